// A table of active policies.

import { withdraw } from "./change.js";
import { mayBlock, mayChange } from "./session.js";
import { ago, left } from "./time.js";
import { button, policyLink, some, table } from "./widgets.js";

/** With `address`, a withdrawal also lists the other claims on that address. */
export function policyTable(label, policies, address) {
  const withdrawal = (policy) =>
    mayChange(policy) && button("Withdraw", () => withdraw(policy, address), { "aria-label": `Withdraw ${policy.name}` });
  const columns = {
    Policy: (policy) => policyLink(policy.name),
    Kind: (policy) => (policy.is_block ? "block" : "rules") + (policy.direction === "both" ? "" : `, ${policy.direction}`),
    Owner: (policy) => policy.owner,
    "Time left": (policy) => left(policy.expires_at),
    Priority: (policy) => policy.priority,
    Targets: (policy) => some(policy.devices) || "no device",
    Stored: (policy) => ago(policy.created_at),
    "": mayBlock() && withdrawal,
  };
  return table(label, columns, policies, (policy) => policy.name);
}
