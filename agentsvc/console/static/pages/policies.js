// The active policies.

import { policyTable } from "../claims.js";
import { devices } from "../fleet.js";
import { input, select } from "../forms.js";
import { listing } from "../listing.js";
import { counted, notice } from "../widgets.js";

export function policiesPage({ query, reload }) {
  const names = new Set([...devices.keys(), query.device].filter(Boolean));
  const fields = [
    input("Name contains", "search", query.search),
    input("Address or prefix", "address", query.address),
    input("Owner", "owner", query.owner),
    select("Device", "device", query.device, [["", "Any"], ...[...names].map((name) => [name, name])]),
  ];
  const render = ({ policies }) =>
    policies.length ? policyTable("Policies", policies) : notice("plain", "No active policy is listed here.");
  const sum = ({ total }) => `${counted(total, "active policy", "active policies")} · `;
  return { title: "Policies", ...listing({ target: "policies", limit: 50, fields, query, reload, render, sum }) };
}
