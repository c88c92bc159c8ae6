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

/** Tensors and layers, alone or nested. Each is named by its path, as "blocks.0.weight". */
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

/** Either part may be the root, whose name is empty. */
export function memberName(parent: string, member: string): string {
  return parent && member ? `${parent}.${member}` : parent + member;
}

export function flatten<T>(
  what: string,
  tree: unknown,
  isLeaf: (node: unknown) => node is T,
): Leaf<T>[] {
  const leaves = new Map<string, Leaf<T>>();
  const ancestors = new Set<unknown>();
  const visit = (node: unknown, path: string[]): void => {
    if (node === null || node === undefined) return;
    const name = path.join(".");
    const place = [what, ...path].join(".");
    if (ancestors.has(node)) throw new ArgumentError(`${place} contains itself`);
    ancestors.add(node);
    if (isLeaf(node)) {
      if (leaves.has(name)) throw new ArgumentError(`${place} is named twice`);
      leaves.set(name, { name, path, value: node });
    } else if (isModule(node)) {
      visit(node.parameters(), path);
    } else if (["Array", "Object"].includes(tagOf(node))) {
      for (const [key, child] of Object.entries(node)) visit(child, [...path, key]);
    } else {
      refuse(place, node, "a Tensor, a layer, or an array or object of them");
    }
    ancestors.delete(node);
  };
  visit(tree, []);
  return [...leaves.values()];
}

/** What is at `path`; null if a null is on the way. */
export function follow(tree: unknown, path: string[]): unknown {
  return path.reduce((node, key) => node && (node as Record<string, unknown>)[key], tree);
}
