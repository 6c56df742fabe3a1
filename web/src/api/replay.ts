/** A replay as a data source: it answers the server's views by slicing the arrays that Python computed. */

import { histogram, moments } from "../charts/statistics";
import { plural } from "../charts/text";
import type {
  AskWhy,
  BatchHeader,
  Inspection,
  PartReading,
  ReplayConnections,
  ReplayWhy,
  Unit,
} from "./messages.generated";
import type { OpenedReplay } from "./replayFile";
import { type Batch, type DataSource, Refusal, type ViewRequest, type WhyListener, type WhyNews } from "./source";
import { heldWhy, sourceScores, whyNamed } from "./replayWhys";

export class ReplaySource implements DataSource {
  constructor(private readonly replay: OpenedReplay) {}

  get heldWhys(): readonly ReplayWhy[] {
    return this.replay.whys;
  }

  async why(ask: AskWhy, onNews?: WhyListener): Promise<WhyNews> {
    return this.followWhy(heldWhy(this.replay, ask).id, onNews);
  }

  async followWhy(id: string, onNews?: WhyListener): Promise<WhyNews> {
    const news: WhyNews = { id, report: whyNamed(this.replay, id).report, state: "complete", detail: "" };
    onNews?.(news);
    return news;
  }

  async follow(_recording: string, onBatch: (batch: Batch) => void): Promise<void> {
    const { header, data } = this.array("heat");
    onBatch({ header: { ...header, info: this.replay.info, predictions: this.replay.predictions }, data });
  }

  async view(request: ViewRequest): Promise<Batch> {
    const { view, start = 0 } = request;
    const [layer, length] = [request.layer ?? 0, this.replay.info.n_positions];
    const [stop, position] = [request.stop ?? length, request.position ?? length - 1];
    if (request.why) return this.scores(whyNamed(this.replay, request.why), request, start, stop, position);
    if (view === "neurons") return this.neurons(layer, position);
    if (view === "sources") return this.sources(layer, request.head ?? 0, position);
    if (view === "attention") return this.attention(layer, request.head ?? null, start, stop);
    if (view === "heat" || view === "predictions") {
      const heat = this.array("heat");
      return { ...heat, header: { ...heat.header, predictions: this.replay.predictions } };
    }
    return this.rows(this.array(`${view}/${layer}`), start, stop);
  }

  async inspect(_recording: string, unit: Unit, position: number): Promise<Inspection> {
    const { quantity, series, mean, std } = this.series(unit, position);
    const value = series[unit.kind === "edge" ? unit.key : position] ?? NaN;
    if (value === -Infinity)
      throw unit.kind === "edge" ? new Refusal("The mask hides that key from this token.") : leftOut();
    const stored = this.connected(unit, position);
    return {
      unit,
      position,
      quantity,
      value,
      z_score: (value - mean) / (std || 1),
      // A masked key has no weight, but a token that the replay left out has no value at all.
      series: series.map((each) => (each === -Infinity && unit.kind === "edge" ? 0 : each)),
      histogram: histogram(series),
      neurons: null,
      connections: stored?.connections ?? null,
      note: stored
        ? null
        : "Connections need the model's weights, and this replay holds them only for some layers' strongest head and neuron, at the token where the output is read.",
    };
  }

  async reading(_recording: string, unit: Unit, position: number): Promise<PartReading | null> {
    return this.connected(unit, position)?.reading ?? null;
  }

  close(): void {}

  private connected(unit: Unit, position: number): ReplayConnections | undefined {
    const same = (other: Unit) =>
      (["kind", "layer", "index", "key"] as const).every((field) => other[field] === unit[field]);
    return this.replay.connections.find((entry) => entry.position === position && same(entry.unit));
  }

  private array(name: string): Batch {
    const found = this.replay.arrays.get(name);
    if (found) return found;
    const prefix = `${name.replace(/\/\d+$/, "")}/`;
    const layers = [...this.replay.arrays.keys()]
      .filter((key) => key.startsWith(prefix))
      .map((key) => Number(key.slice(prefix.length)))
      .sort((a, b) => a - b);
    throw leftOut(
      layers.length ? ` The replay has it in ${plural(layers.length, "layer")}: ${layers.join(", ")}.` : "",
    );
  }

  private scores(why: ReplayWhy, request: ViewRequest, start: number, stop: number, position: number): Batch {
    const [view, layer, head] = [request.view, request.layer ?? 0, request.head ?? 0];
    const heat = this.array(`why/${why.id}/heat`);
    const rows = (name: string, first: number, last: number): Batch => {
      const held = this.array(`why/${why.id}/${name}/${layer}`);
      const [count = 0, width = 0] = held.header.shape;
      if (first < held.header.start + count) return this.rows(held, first, last);
      const header = { ...held.header, start: first, shape: [last - first, width] };
      return { header, data: new Float32Array((last - first) * width).fill(-Infinity) };
    };
    if (view === "heat") return heat;
    if (view === "heads" || view === "mlp") return rows(view, start, stop);
    if (view !== "neurons" && view !== "sources") throw new Refusal(`The view ${view} has no scores.`);
    const { header, data } = view === "neurons" ? this.neurons(layer, position) : this.sources(layer, head, position);
    const [width, firstBlamed] = [header.shape[1] ?? 0, Number(this.replay.info.model.traits.causal)];
    const scores =
      view === "neurons"
        ? rows("mlp", position, position + 1).data
        : sourceScores(why, layer, head, position, width, firstBlamed);
    data.set(scores, data.length - width);
    return { header: { ...header, why: why.id, units: heat.header.units }, data };
  }

  /** Rows [start, stop) of an array [pos, …]. Those that the replay left out have no value. */
  private rows({ header, data }: Batch, start: number, stop: number): Batch {
    const width = header.shape.at(-1) ?? 0;
    const first = Math.max(start, header.start);
    if (first >= Math.min(stop, header.start + data.length / width)) throw leftOut();
    const rows = new Float32Array((stop - start) * width).fill(-Infinity);
    rows.set(data.subarray((first - header.start) * width, (stop - header.start) * width), (first - start) * width);
    return { header: { ...header, start, shape: [stop - start, width] }, data: rows };
  }

  private attention(layer: number, head: number | null, start: number, stop: number): Batch {
    const { header, data } = this.array(`attention/${layer}`);
    const [nHeads = 0, queries = 0, keys = 0] = header.shape;
    const heads = head === null ? Array.from({ length: nHeads }, (_, index) => index) : [head];
    const cut = new Float32Array(heads.length * (stop - start) * keys);
    heads.forEach((each, index) => {
      const one = { header, data: data.subarray(each * queries * keys, (each + 1) * queries * keys) };
      cut.set(this.rows(one, start, stop).data, index * (stop - start) * keys);
    });
    return { header: { ...header, start, shape: [heads.length, stop - start, keys] }, data: cut };
  }

  private neurons(layer: number, position: number): Batch {
    const { header, data } = this.rows(this.array(`mlp/${layer}`), position, position + 1);
    const routed = this.replay.info.model.layers[layer]?.n_experts;
    const norms = routed ? data.map(() => 1) : this.array(`neuron_norms/${layer}`).data;
    const scores = data.map((value) => (value - (header.mean ?? 0)) / (header.std || 1));
    return parts(header, [data, scores, data.map((value, neuron) => Math.abs(value) * (norms[neuron] ?? NaN))]);
  }

  private sources(layer: number, head: number, position: number): Batch {
    const { header, data } = this.attention(layer, head, position, position + 1);
    const norms = column(this.array(`value_norms/${layer}`), head);
    return parts(header, [
      data,
      data.map((weight, key) => (weight === -Infinity ? weight : Math.abs(weight) * (norms[key] ?? NaN))),
    ]);
  }

  private series({ kind, layer, index }: Unit, position: number) {
    const length = this.replay.info.n_positions;
    const pastFirst = (values: Float32Array, width: number) => moments(length > 1 ? values.subarray(width) : values);
    const ofLayer = ({ mean, std }: BatchHeader) => ({ mean: mean ?? 0, std: std ?? 1 });
    if (kind === "layer") {
      const { header, data } = this.array("heat");
      const start = layer * (header.shape[1] ?? 0) * length;
      const heat = data.subarray(start, start + length);
      return { quantity: "‖resid_post − resid_pre‖", series: [...heat], ...pastFirst(heat, 1) };
    }
    if (kind === "head") {
      const norms = this.array(`heads/${layer}`);
      return {
        quantity: "‖z W_O‖",
        series: column(norms, index),
        ...pastFirst(norms.data, norms.header.shape[1] ?? 0),
      };
    }
    if (kind === "neuron" || kind === "expert") {
      const active = this.rows(this.array(`mlp/${layer}`), 0, length);
      return {
        quantity: kind === "neuron" ? "activation" : "routing weight",
        series: column(active, index),
        ...ofLayer(active.header),
      };
    }
    const row = this.attention(layer, index, position, position + 1);
    return { quantity: "attention weight", series: [...row.data], ...ofLayer(row.header) };
  }
}

const leftOut = (where = "") =>
  new Refusal(
    `This replay doesn't hold that detail: it was left out to keep the file small. The whole recording has it.${where}`,
  );

function column({ header, data }: Batch, index: number): number[] {
  const [rows = 0, width = 0] = header.shape;
  return Array.from({ length: rows }, (_, row) => data[row * width + index] ?? NaN);
}

function parts(header: BatchHeader, rows: Float32Array[]): Batch {
  const width = rows[0]?.length ?? 0;
  const data = new Float32Array(rows.length * width);
  rows.forEach((row, index) => data.set(row, index * width));
  return { header: { ...header, seq_position: header.start, shape: [rows.length, width] }, data };
}
