/** What the last frame cost and showed. `rikugan.debug.stats()` reports it, for tests and benchmarks. */

export const renderStats = { frames: 0, drawCalls: 0, geometries: 0, textures: 0, labels: [] as string[] };
