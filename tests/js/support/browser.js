import { chromium } from "playwright-core";

/** Headless Chromium, from where scripts/lib/node.sh found it. */
export function launch() {
  const executablePath = process.env.QUAVER_CHROMIUM;
  if (!executablePath) throw new Error("QUAVER_CHROMIUM must name a browser; scripts/test sets it");
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}
