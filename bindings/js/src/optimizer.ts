import { choice, flag, integer, only, record } from "./checks.js";
import { ArgumentError, DisposedError } from "./errors.js";
import { Resource } from "./handle.js";
import type {
  Hyperparameters,
  Method,
  OptimizerOptions,
  StepOptions,
} from "./optimizer-options.js";
import type { Session } from "./session.js";
import type { Values } from "./table.js";
import { Tensor } from "./tensor.js";
import { flatten, follow } from "./tree.js";
import type { Leaf, Tree } from "./tree.js";
import type { Reply } from "./wire.js";

const ENTRY = "qv_optimizer_entry";

/** @internal Where an optimizer's state comes from, if it isn't fresh. */
export class Checkpoint {
  constructor(readonly load: (name: string, param: Tensor) => Reply) {}
}

function isTensor(node: unknown): node is Tensor {
  return node instanceof Tensor;
}

/** Updates tensors in place, all in one call, keeping 8-bit or 32-bit state. */
export class Optimizer extends Resource {
  /** By dotted name, as "fc1.weight". */
  readonly params: Readonly<Record<string, Tensor>>;
  /** By parameter, then by field of qv_optimizer_entry, as "step" or "firstScales". */
  readonly state: Readonly<Record<string, Readonly<Record<string, Tensor>>>>;
  /** These three are read at every step, so a schedule assigns `options.lr`. */
  options: Hyperparameters & { method?: Method };
  overrides: Record<string, Hyperparameters>;
  stepOptions: StepOptions;
  readonly #session: Session;
  readonly #leaves: Leaf<Tensor>[];
  readonly #seeds = new Map<string, unknown>();
  #disposed = false;

  /** `params` are tensors or layers, alone or in arrays and objects. They remain the caller's. */
  constructor(params: Tree, method?: Method, options?: OptimizerOptions);
  /** @internal */
  constructor(params: Tree, checkpoint: Checkpoint, options: OptimizerOptions);
  constructor(params: Tree, source: Method | Checkpoint = "adam", options: OptimizerOptions = {}) {
    super();
    record("options", options);
    const {
      bits = 8,
      min8bitSize = 4096,
      offload = false,
      seed = 0,
      overrides = {},
      stepOptions = {},
      ...rest
    } = options;
    this.#leaves = flatten("params", params, isTensor);
    if (!this.#leaves[0]) throw new ArgumentError("params holds no tensor");
    const session = (this.#session = this.#leaves[0].value.session);
    this.params = Object.fromEntries(this.#leaves.map(({ name, value }) => [name, value]));
    this.options = source instanceof Checkpoint ? rest : { method: source, ...rest };
    this.overrides = { ...overrides };
    this.stepOptions = { ...stepOptions };
    this.#checkNames();
    session.table.struct("qv_optimizer_options", "options", this.options);
    session.table.struct("qv_step_options", "options.stepOptions", stepOptions);
    choice("options.bits", bits, [8, 32]);
    const storage = [
      bits,
      integer("options.min8bitSize", min8bitSize),
      Number(flag("options.offload", offload)),
    ];
    const stream = BigInt(integer("options.seed", seed, 32) >>> 0) << 32n;

    const makeState = (
      { name, value }: Leaf<Tensor>,
      position: number,
    ): [string, Record<string, Tensor>] => {
      session.admit(`params.${name}`, value, "Tensor");
      if (source instanceof Checkpoint)
        return [name, this.#adoptState(name, source.load(name, value), position === 0)];
      const entry = {
        options: this.#optionsOf(name),
        param: value,
        seed: stream + BigInt(position),
      };
      // Making state reads no values, so it needn't wait for asynchronous calls.
      const words = session.table
        .struct(ENTRY, name, entry)
        .map((word) => (typeof word === "object" ? word.cell.address : word));
      return [
        name,
        this.#adoptState(name, session.send("optimizer_state_create", [...storage, ...words])),
      ];
    };
    this.state = session.heap.scope(() => Object.fromEntries(this.#leaves.map(makeState)));
  }

  /** Of loaded options, the first parameter's become `options`, and differences `overrides`. */
  #adoptState(name: string, reply: Reply, firstLoaded?: boolean): Record<string, Tensor> {
    const session = this.#session;
    const { options, seed, ...tensors } = session.table.read(ENTRY, reply, (address, field) =>
      field === "param" || field === "lrTensor" ? undefined : Tensor.adopt(session, address),
    );
    this.#seeds.set(name, seed);
    if (firstLoaded) this.options = options as Values;
    if (firstLoaded === false) {
      const shared = this.options as Values;
      const own = Object.entries(options as Values).filter(([key, value]) => value !== shared[key]);
      if (own.length) this.overrides[name] = Object.fromEntries(own);
    }
    delete tensors.param;
    return tensors as Record<string, Tensor>;
  }

  #checkNames(): void {
    if (Object.keys(this.overrides).length)
      only("overrides", this.overrides, Object.keys(this.params));
  }

  #optionsOf(name: string): Hyperparameters {
    return Object.hasOwn(this.overrides, name)
      ? { ...this.options, ...this.overrides[name] }
      : this.options;
  }

  /** @internal Each parameter with its qv_optimizer_entry. */
  entries(): [Leaf<Tensor>, Values][] {
    if (this.#disposed) throw new DisposedError("the optimizer was disposed");
    this.#checkNames();
    return this.#leaves.map((leaf) => {
      const { name, value: param } = leaf;
      return [
        leaf,
        { options: this.#optionsOf(name), param, seed: this.#seeds.get(name), ...this.state[name] },
      ];
    });
  }

  /**
   * `grads` is nested as the parameters were, and may hold more, as a layer's gradients do.
   * A parameter whose gradient is null is left alone.
   */
  step(grads: Tree, options: StepOptions = {}): void {
    const entries = this.entries().map(([{ name, path }, entry]) => {
      const grad = follow(grads, path);
      const place = ["grads", ...path].join(".");
      if (grad === undefined)
        throw new ArgumentError(`${place} is missing; null skips the parameter "${name}"`);
      if (grad !== null) this.#session.admit(place, grad, "Tensor");
      return { ...entry, grad };
    });
    this.#session.op("optimizerStep", {
      entries,
      options: { ...this.stepOptions, ...record("options", options) },
    });
  }

  stepAsync(grads: Tree, options?: StepOptions): Promise<void> {
    return this.#session.background(() => {
      this.step(grads, options);
    });
  }

  /** Frees the state, not the parameters. */
  dispose(): void {
    this.#disposed = true;
    for (const state of Object.values(this.state))
      for (const tensor of Object.values(state)) tensor.dispose();
  }
}
