// The words for a deployment's status. Only what a real device holds, and has read back, is "Enforced".

import { isEmulated } from "./fleet.js";
import { badge, small } from "./widgets.js";

/** For each: its word, its tone and what it means. */
export const STATUSES = {
  enforced: ["Enforced", "good", "Every device has the change, and it was read back."],
  pending: ["Pending", "warn", "Stored, but not yet on every device. It is retried until it is."],
  partial: ["Partial", "bad", "A device refused. The change stays where it holds, and is offered again."],
  failed: ["Failed", "bad", "A device refused, and the earlier version is back."],
  rolling_back: ["Rolling back", "bad", "The earlier version is being put back."],
  rolled_back: ["Rolled back", "bad", "The earlier version is back."],
  superseded: ["Superseded", "plain", "A later version, a withdrawal or its expiry overtook it."],
  planned: ["Planned", "plain", "A preview. Nothing has been stored or sent."],
};
const EMULATED = ["Emulated", "plain", "Only emulated routers have the change. No real device enforces it."];
const NOWHERE = ["On no device", "plain", "It concerns no device."];

/** What to say of a deployment. */
export function standing({ status, devices }) {
  if (status === "enforced" && !devices.length) return NOWHERE;
  if (status === "enforced" && devices.every((result) => isEmulated(result.device))) return EMULATED;
  return STATUSES[status] ?? [status, "plain", ""];
}

export function deploymentStatus(deployment) {
  const { devices, status, confirm_by: confirmBy } = deployment;
  const emulated = devices.filter((result) => isEmulated(result.device)).length;
  return [
    badge(...standing(deployment)),
    confirmBy && status === "enforced" && [" ", badge("Not confirmed", "warn")],
    emulated > 0 && emulated < devices.length && small(`${emulated} of ${devices.length} devices emulated`),
  ];
}

export function resultStatus(result) {
  if (result.status === "planned" && result.error) return badge("Not planned", "bad");
  return badge(...standing({ status: result.status, devices: [result] }));
}

export const emulatedMark = (name) => isEmulated(name) && [" ", badge("Emulated", "plain")];
