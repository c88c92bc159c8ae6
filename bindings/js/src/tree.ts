/** Nested arrays, objects and layers of tensors, and the dotted names of their leaves. */
import { refuse, tagOf } from "./checks.js";
import { ArgumentError } from "./errors.js";
import type { Int8Weight } from "./int8-weight.js";
import type { Tensor } from "./tensor.js";

/** Anything with this method stands for what it returns, as the layers do. */
export interface Module {
  /** The tensors and layers that it holds, by name. */
  parameters(): Tree;
}

/**
 * Tensors and layers, alone or nested. Each is named by its path, as "blocks.0.weight".
 * null is none. undefined is refused, as probably a mistyped field, except as a weight's `bias`.
 */
export type Tree =
  | Tensor
  | Int8Weight
  | Module
  | null
  | undefined
  | readonly Tree[]
  | { readonly [name: string]: Tree };

export interface Leaf<T> {
  name: string;
  path: string[];
  value: T;
}

function isModule(node: unknown): node is Module {
  return typeof (node as Partial<Module> | null)?.parameters === "function";
}

function hasFields(node: unknown): boolean {
  return ["Array", "Object"].includes(tagOf(node));
}

/** Either part may be the root, whose name is empty. */
export function memberName(parent: string, member: string): string {
  return parent && member ? `${parent}.${member}` : parent + member;
}

/** The layers that returned these from `parameters()`. */
const owners = new WeakMap<object, Module>();

/** What a layer's parameters leave out, and what a file must hold in order to keep that. */
interface Omission {
  part: string;
  keptBy: unknown;
}

/** While a walk calls a module's `parameters()`: those of the layers that it asks. */
let omitted: Omission[] | undefined;

/** Marks a layer's parameters as its own. */
export function ownedBy<T extends object>(layer: Module, parameters: T, omission?: Omission): T {
  owners.set(parameters, layer);
  if (omission) omitted?.push(omission);
  return parameters;
}

/** A copy of a layer's parameters bears no mark, so only the call shows that it was made. */
function parametersOf(module: Module): { parameters: Tree; omissions: Omission[] } {
  const [outer, omissions] = [omitted, [] as Omission[]];
  omitted = omissions;
  try {
    return { parameters: module.parameters(), omissions };
  } finally {
    omitted = outer;
  }
}

/** A leaf, and what is saved with it if it is a layer. */
function partsOf(leaf: unknown): unknown[] {
  if (!isModule(leaf)) return [leaf];
  const parameters = Object.values(leaf.parameters() ?? {}) as unknown[];
  return [leaf, (leaf as { weight?: unknown }).weight, ...parameters.flatMap(partsOf)];
}

/** null if a getter throws, as one over a cache that isn't filled yet does. */
function fieldOf(node: object, key: string | symbol): unknown {
  try {
    return Reflect.get(node, key);
  } catch {
    return null;
  }
}

/** The layer whose parameters `node` is, unless they were edited since. */
function ownerOf(node: unknown): Module | undefined {
  const layer = owners.get(node as object);
  if (!layer) return undefined;
  const given = Object.entries(node as object).flat();
  const whole = Object.entries(layer.parameters() as object).flat();
  return given.length === whole.length && given.every((part, at) => part === whole[at])
    ? layer
    : undefined;
}

/** The prototypes of its class and of those that this extends; none for a plain object. */
function classesOf(node: object): object[] {
  const prototype = Object.getPrototypeOf(node) as object | null;
  return prototype && Object.getPrototypeOf(prototype) ? [prototype, ...classesOf(prototype)] : [];
}

/** Only a class's source shows that it has #private fields. */
function usesPrivateFields(prototype: object): boolean {
  return /\.#[\p{L}_$]/u.test(String(prototype.constructor));
}

/** Of getters, symbols and whatever else a loop over the fields passes by. */
function unlistedKeys(node: object, classes: object[]): (string | symbol)[] {
  return [node, ...classes].flatMap((holder) =>
    Reflect.ownKeys(holder).filter(
      (key) => typeof key === "symbol" || !Object.getOwnPropertyDescriptor(holder, key)?.enumerable,
    ),
  );
}

/** Leaves getters alone, as they could make new objects without end. */
function contentsOf(node: object): unknown[] {
  if (isModule(node)) return [node.parameters()];
  if (node instanceof Map || node instanceof Set) return [...(node.values() as Iterable<unknown>)];
  if (!hasFields(node)) return [];
  return Object.values(Object.getOwnPropertyDescriptors(node)).map(({ value }): unknown => value);
}

/** At any depth, in something that need not be a valid tree. */
function leavesWithin<T>(root: unknown, isLeaf: (node: unknown) => node is T): T[] {
  const reached = new Set([root]);
  for (const node of reached)
    if (node && typeof node === "object" && !isLeaf(node))
      for (const child of contentsOf(node)) reached.add(child);
  return [...reached].filter(isLeaf);
}

/**
 * Refuses whatever may hold, or have been meant to hold, a tensor that the result lacks.
 * `holder` is the layer that `tree` belongs to, if the caller has dealt with that.
 */
export function flatten<T>(
  what: string,
  tree: unknown,
  isLeaf: (node: unknown) => node is T,
  holder?: Module,
): Leaf<T>[] {
  const leaves = new Map<string, Leaf<T>>();
  const ancestors = new Set<unknown>();
  // What the result must hold, and the complaint if it doesn't. A later field may yet supply it.
  const required = new Map<unknown, string>();

  const visitFields = (node: object, path: string[], place: string): void => {
    const before = leaves.size;
    for (const key in node) {
      const child = fieldOf(node, key);
      const isAbsentBias = key === "bias" && child === undefined && "weight" in node;
      const isMethod = typeof child === "function" && !Object.hasOwn(node, key);
      if (!isAbsentBias && !isMethod) visit(child, [...path, key]);
    }
    const classes = Array.isArray(node) ? [] : classesOf(node);
    if (classes.length && (leaves.size === before || classes.some(usesPrivateFields)))
      throw new ArgumentError(
        `${place} is an instance of ${node.constructor.name || "a class"}, whose public fields ` +
          "may not show its tensors; list them in a parameters() method",
      );
    for (const key of unlistedKeys(node, classes))
      for (const leaf of leavesWithin(fieldOf(node, key), isLeaf))
        required.set(
          leaf,
          `${place}.${String(key)} is no public field; list it in a parameters() method`,
        );
  };

  const visit = (node: unknown, path: string[]): void => {
    if (node === null) return;
    const name = path.join(".");
    const place = [what, ...path].join(".");
    if (ancestors.has(node)) throw new ArgumentError(`${place} contains itself`);
    ancestors.add(node);
    // A module that passes on a layer's parameters holds that layer, and a file needs all of it.
    const owner = ownerOf(node);
    const value = isLeaf(owner) && [...ancestors].some(isModule) ? owner : node;
    if (isLeaf(value)) {
      if (leaves.has(name)) throw new ArgumentError(`${place} is named twice`);
      leaves.set(name, { name, path, value });
    } else if (isModule(node)) {
      const { parameters, omissions } = parametersOf(node);
      if (parameters === undefined)
        throw new ArgumentError(`${place}.parameters() returned nothing`);
      for (const { part, keptBy } of omissions)
        if (isLeaf(keptBy))
          required.set(
            keptBy,
            `${place}.parameters() takes a layer's parameters apart, which loses its ${part}; ` +
              "list the layer itself",
          );
      visit(parameters, path);
    } else if (hasFields(node)) {
      visitFields(node as object, path, place);
    } else {
      refuse(place, node, "a Tensor, a layer, an array or object of them, or null for none");
    }
    ancestors.delete(node);
  };
  visit(tree, []);
  const found = [...leaves.values()];
  const held = new Set([holder, ...found.map(({ value }) => value)].flatMap(partsOf));
  for (const [value, complaint] of required)
    if (!held.has(value)) throw new ArgumentError(complaint);
  return found;
}

/** What is at `path`; null if a null is on the way. */
export function follow(tree: unknown, path: string[]): unknown {
  return path.reduce((node, key) => node && (node as Record<string, unknown>)[key], tree);
}
