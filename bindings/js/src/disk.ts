/** Paths, and the file system for an engine that has none of its own. */
import { text } from "./checks.js";
import { nodeBuiltin } from "../../../wasm/instance.js";
import { FileError, messageOf, UnavailableError } from "./errors.js";

export function pathOf(place: string | URL): string {
  if (!nodeBuiltin)
    throw new UnavailableError("there is no file system here; use serialize and deserialize");
  const isFileUrl = place instanceof URL && place.protocol === "file:";
  return nodeBuiltin("node:path").resolve(
    text("path", isFileUrl ? nodeBuiltin("node:url").fileURLToPath(place) : place),
  );
}

function failure(verb: string, path: string, cause: unknown): FileError {
  return new FileError(`can't ${verb} ${path}: ${messageOf(cause)}`, { cause });
}

export async function readFile(path: string): Promise<Uint8Array> {
  try {
    return (await nodeBuiltin?.("node:fs/promises").readFile(path)) ?? new Uint8Array();
  } catch (cause) {
    throw failure("read", path, cause);
  }
}

/** Until the new file is whole and on the disk, the old one stays. A link is replaced, as in C. */
export async function replaceFile(path: string, bytes: Uint8Array): Promise<void> {
  if (!nodeBuiltin) return;
  const fs = nodeBuiltin("node:fs/promises");
  const old = await fs.stat(path).catch(() => undefined);
  if (old && !old.isFile()) throw failure("write", path, "it isn't a regular file");
  const id = nodeBuiltin("node:crypto").randomUUID().slice(0, 8);
  const temporary = nodeBuiltin("node:path").join(path, "..", `.quaver-${id}.tmp`);
  try {
    await fs.writeFile(temporary, bytes, { flag: "wx", flush: true, mode: old?.mode ?? 0o666 });
    if (old) await fs.chmod(temporary, old.mode & 0o777); // whatever the umask
    await fs.rename(temporary, path);
  } catch (cause) {
    await fs.unlink(temporary).catch(() => undefined);
    throw failure("write", path, cause);
  }
}
