/**
 * Layers over the ops. A layer owns its tensors and keeps nothing of a call: `forwardSaving`
 * returns what `backward` needs, and `backward` the gradients under the parameters' names.
 */
import { choice, only, refuse } from "./checks.js";
import { ArgumentError, ShapeError } from "./errors.js";
import { Handle, Resource } from "./handle.js";
import type { Int8Weight } from "./int8-weight.js";
import type { Activation, FloatDType } from "./names.js";
import * as ops from "./ops/index.js";
import type { DenseOptions, Int8Options, MlpOptions } from "./ops/index.js";
import type { Optional } from "./ops/outputs.js";
import type { Session } from "./session.js";
import type { Tensor } from "./tensor.js";
import type { Tree } from "./tree.js";

/** A forward pass's output, and what its backward pass needs. `x` is the caller's own handle. */
export interface Pass {
  y: Tensor;
  x?: Tensor;
  saved?: Tensor | null;
  hidden?: Tensor | null;
}

export interface BackwardOptions {
  /** Whether x's gradient is wanted, as it isn't in a first layer. Default: true. */
  input?: boolean;
}

// Types, not interfaces, so that they count as trees.
export type Gradients = { weight: Tensor; bias: Tensor | null };
export type BiasGradients = { bias: Tensor | null };

export function sessionOf(name: string, handle: unknown): Session {
  return handle instanceof Handle ? handle.session : refuse(name, handle, "a Tensor or Int8Weight");
}

function floatTypeOf(bias: Tensor | null): FloatDType | undefined {
  return bias?.dtype as FloatDType | undefined;
}

function wantsInput(options: BackwardOptions): boolean {
  return only("options", options, ["input"]).input ?? true;
}

function inputOf(pass: Pass | undefined): Tensor {
  return pass?.x ?? refuse("pass", pass, "the result of this layer's forwardSaving");
}

export abstract class Layer extends Resource {
  readonly #session: Session;

  /** @internal */
  constructor(session: Session) {
    super();
    this.#session = session;
  }

  /** @internal */
  scope<T>(work: (session: Session) => T): T {
    return this.#session.heap.scope(() => work(this.#session));
  }

  /** The tensors that can be trained, by name. */
  abstract parameters(): Tree;
  abstract forward(x: Tensor): Tensor;
  abstract forwardSaving(x: Tensor): Pass;

  forwardAsync(x: Tensor): Promise<Tensor> {
    return this.#session.background(() => this.forward(x));
  }
}

abstract class Linear<
  Weight extends Tensor | Int8Weight,
  Options extends { activation?: Activation },
> extends Layer {
  readonly weight: Weight;
  readonly bias: Tensor | null;
  readonly options: Options;

  /** @internal */
  constructor(weight: Weight, kind: string, bias: Optional, options: Options, type: string) {
    const session = sessionOf("weight", weight);
    session.admit("weight", weight, kind);
    session.table.struct(type, "options", options);
    const [rows] = weight.shape;
    if (weight.shape.length !== 2)
      throw new ShapeError(`weight has rank ${weight.shape.length}; expected a matrix [N, K]`);
    if (bias) session.admit("bias", bias, "Tensor");
    if (bias && bias.shape.join() !== String(rows))
      throw new ShapeError(`bias has shape [${bias.shape.join(", ")}]; expected [${rows}]`);
    super(session);
    this.weight = weight;
    this.bias = bias ?? null;
    this.options = { ...options };
  }

  /** Undefined if there is none. */
  get activation(): Activation | undefined {
    return this.options.activation === "none" ? undefined : this.options.activation;
  }

  dispose(): void {
    this.weight.dispose();
    this.bias?.dispose();
  }
}

/** activation(x weightᵀ + bias) over a trainable float weight [N, K]. */
export class FusedDense extends Linear<Tensor, DenseOptions> {
  constructor(weight: Tensor, bias?: Optional, options: DenseOptions = {}) {
    super(weight, "Tensor", bias, options, "qv_dense_options");
  }

  parameters(): Gradients {
    return { weight: this.weight, bias: this.bias };
  }

  forward(x: Tensor): Tensor {
    return this.scope((s) => ops.dense(s, x, this.weight, this.bias, this.options));
  }

  forwardSaving(x: Tensor): Pass {
    if (!this.activation) return { x, y: this.forward(x) };
    return this.scope((s) => ({
      x,
      ...ops.denseSaving(s, x, this.weight, this.bias, this.options),
    }));
  }

  backward(
    gradY: Tensor,
    pass: Pass,
    options: BackwardOptions = {},
  ): Gradients & { x: Tensor | null } {
    const x = inputOf(pass);
    const product = { ...this.options, activation: "none" } as const;
    return this.scope((s) => {
      const gradZ = this.activation
        ? ops.activateBackward(s, gradY, pass.saved, this.activation).gradZ
        : gradY;
      const grads = ops.denseBackwardWeight(s, gradZ, x, {
        ...product,
        biasDtype: floatTypeOf(this.bias),
      });
      const gradX = wantsInput(options)
        ? ops.denseBackwardInput(s, gradZ, this.weight, null, product).gradX
        : null;
      return { x: gradX, weight: grads.gradWeight, bias: grads.gradBias };
    });
  }
}

/** The LLM.int8() layer. Its weight is frozen; gradients flow through it, and to its bias. */
export class Int8Linear extends Linear<Int8Weight, Int8Options> {
  constructor(weight: Int8Weight, bias?: Optional, options: Int8Options = {}) {
    super(weight, "Int8Weight", bias, options, "qv_int8_options");
  }

  /** Quantizes `weight` and copies `bias`, so both remain the caller's. */
  static fromFloat(weight: Tensor, bias?: Optional, options: Int8Options = {}): Int8Linear {
    const s = sessionOf("weight", weight);
    if (bias) s.admit("bias", bias, "Tensor");
    return s.heap.scope(
      () => new Int8Linear(ops.int8WeightQuantize(s, weight), bias?.to(), options),
    );
  }

  parameters(): BiasGradients {
    return { bias: this.bias };
  }

  /** The float weight. */
  dequantize(dtype?: FloatDType): Tensor {
    return this.weight.dequantize(dtype);
  }

  forward(x: Tensor): Tensor {
    return this.scope((s) => ops.int8Linear(s, x, this.weight, this.bias, this.options));
  }

  forwardSaving(x: Tensor): Pass {
    if (!this.activation) return { y: this.forward(x) };
    return this.scope((s) => ops.int8LinearSaving(s, x, this.weight, this.bias, this.options));
  }

  /** Without an activation it needs no pass. */
  backward(gradY: Tensor, pass?: Pass): BiasGradients & { x: Tensor } {
    const biasDtype = floatTypeOf(this.bias);
    return this.scope((s) => {
      const { gradZ, gradBias } =
        this.activation || biasDtype
          ? ops.activateBackward(s, gradY, pass?.saved, this.activation ?? "none", { biasDtype })
          : { gradZ: gradY, gradBias: null };
      const options = { ...this.options, activation: "none" } as const;
      return { x: ops.int8LinearBackwardInput(s, gradZ, this.weight, options), bias: gradBias };
    });
  }
}

abstract class Mlp<Part extends FusedDense | Int8Linear> extends Layer {
  readonly fc1: Part;
  readonly fc2: Part;

  /** @internal */
  constructor(fc1: Part, fc2: Part, kind: typeof FusedDense | typeof Int8Linear, kindName: string) {
    for (const [name, part] of Object.entries({ fc1, fc2 }))
      if (!((part as unknown) instanceof kind)) refuse(name, part, `the type ${kindName}`);
    if (!fc1.activation || fc2.activation)
      throw new ArgumentError("an MLP needs an activation in fc1, and none in fc2");
    super(fc1.weight.session);
    this.fc1 = fc1;
    this.fc2 = fc2;
  }

  parameters(): { fc1: Part; fc2: Part } {
    return { fc1: this.fc1, fc2: this.fc2 };
  }

  dispose(): void {
    this.fc1.dispose();
    this.fc2.dispose();
  }
}

/** Two float layers in one call, with fc1's activation and options. */
export class FusedMLP extends Mlp<FusedDense> {
  readonly checkpointLvl: 0 | 1 | 2;

  /** `checkpointLvl` is 0 by default; 1 and 2 keep less and recompute more, to the same bits. */
  constructor(fc1: FusedDense, fc2: FusedDense, options: Pick<MlpOptions, "checkpointLvl"> = {}) {
    super(fc1, fc2, FusedDense, "FusedDense");
    this.checkpointLvl = only("options", options, ["checkpointLvl"]).checkpointLvl ?? 0;
    choice("options.checkpointLvl", this.checkpointLvl, [0, 1, 2]);
  }

  #run(x: Tensor, checkpointLvl: 0 | 1 | 2): Pass {
    const { fc1, fc2 } = this;
    const options = { ...fc1.options, checkpointLvl };
    return this.scope((s) => ops.mlp(s, x, fc1.weight, fc1.bias, fc2.weight, fc2.bias, options));
  }

  forward(x: Tensor): Tensor {
    return this.#run(x, 2).y;
  }

  forwardSaving(x: Tensor): Pass {
    return { x, ...this.#run(x, this.checkpointLvl) };
  }

  backward(
    gradY: Tensor,
    pass: Pass,
    options: BackwardOptions = {},
  ): { x: Tensor | null } & Record<"fc1" | "fc2", Record<keyof Gradients, Tensor | null>> {
    const { fc1, fc2 } = this;
    const inputs = [inputOf(pass), fc1.weight, fc1.bias, fc2.weight, fc2.bias] as const;
    const wanted: ops.MlpInput[] = ["weight1", "bias1", "weight2", "bias2"];
    if (wantsInput(options)) wanted.push("x");
    const grads = this.scope((s) =>
      ops.mlpBackward(s, gradY, ...inputs, pass.saved, pass.hidden, { ...fc1.options, wanted }),
    );
    return {
      x: grads.gradX,
      fc1: { weight: grads.gradWeight1, bias: grads.gradBias1 },
      fc2: { weight: grads.gradWeight2, bias: grads.gradBias2 },
    };
  }
}

/** Two int8 layers in one call, with fc1's activation and options. */
export class Int8MLP extends Mlp<Int8Linear> {
  constructor(fc1: Int8Linear, fc2: Int8Linear) {
    super(fc1, fc2, Int8Linear, "Int8Linear");
  }

  #run(x: Tensor, save: boolean): Pass {
    const { fc1, fc2 } = this;
    const options = { ...fc1.options, save };
    return this.scope((s) =>
      ops.int8Mlp(s, x, fc1.weight, fc1.bias, fc2.weight, fc2.bias, options),
    );
  }

  forward(x: Tensor): Tensor {
    return this.#run(x, false).y;
  }

  forwardSaving(x: Tensor): Pass {
    return this.#run(x, true);
  }

  backward(gradY: Tensor, pass: Pass): { x: Tensor; fc1: BiasGradients; fc2: BiasGradients } {
    const { fc1, fc2 } = this;
    const saved =
      (pass as Pass | undefined)?.saved ??
      refuse("pass", pass, "the result of this layer's forwardSaving");
    const options = { ...fc1.options, biasDtypes: [fc1.bias, fc2.bias].map(floatTypeOf) };
    const grads = this.scope((s) =>
      ops.int8MlpBackward(s, gradY, null, fc1.weight, null, fc2.weight, saved, options),
    );
    return { x: grads.gradX, fc1: { bias: grads.gradBias1 }, fc2: { bias: grads.gradBias2 } };
  }
}
