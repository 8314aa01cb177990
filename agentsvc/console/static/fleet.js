// The devices as they last were. Every page needs them.

import { call } from "./api.js";

const PATIENCE_MS = 10_000;

export let devices = new Map();

export async function loadDevices() {
  const page = await call("GET", "devices", { signal: AbortSignal.timeout(PATIENCE_MS) });
  devices = new Map(page.devices.map((device) => [device.name, device]));
}

export const isEmulated = (name) => /emulated/i.test(devices.get(name)?.software ?? "");

/** A word and a tone. */
export function health(device) {
  if (device.paused) return ["Paused", "warn"];
  if (!device.reachable) return ["Unreachable", "bad"];
  if (device.error || device.refused.length) return ["In trouble", "bad"];
  return device.pending ? ["Catching up", "warn"] : ["Healthy", "good"];
}

export const troubled = () => [...devices.values()].filter((device) => health(device)[1] === "bad");
