/** What the last frame cost and showed. `rikugan.debug.stats()` reports it, for tests and benchmarks. */

export const renderStats = {
  frames: 0,
  drawCalls: 0,
  geometries: 0,
  textures: 0,
  labels: [] as string[],
  /** Of a circuit's nodes and words, by name. */
  places: {} as Record<string, readonly [x: number, y: number]>,
};
