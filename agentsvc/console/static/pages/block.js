// Blocking and unblocking addresses.

import { get } from "../api.js";
import { change } from "../change.js";
import { policyTable } from "../claims.js";
import { h, region, show } from "../dom.js";
import { form, input, select, TYPED } from "../forms.js";
import { mayBlock, session } from "../session.js";
import * as ui from "../widgets.js";

const MOST_CLAIMS = 20;
const words = (text) => text.split(/[\s,]+/).filter(Boolean);

export function blockPage({ query }) {
  const title = "Block or unblock";
  if (!mayBlock()) return { title, parts: [ui.notice("plain", "A viewer's token cannot block or unblock.")] };

  const own = region();
  const addresses = h("textarea", { name: "addresses", rows: 2, required: true, "data-first": true, ...TYPED }, query.address);
  const fields = form(
    { class: "card" },
    submit,
    h("label", {}, "Addresses or prefixes", addresses),
    h(
      "div",
      { class: "fields" },
      input("Block for", "ttl", "1h", { placeholder: session.role === "agent" ? "the token's default" : "no expiry" }),
      select("Traffic", "way", "from", [["from", "From them"], ["to", "To them"]]),
      input("Devices or groups", "targets", "", { placeholder: "all" }),
      input("Tag", "tag", "", { placeholder: "default" }),
    ),
    h(
      "div",
      { class: "row" },
      h("button", { class: "primary" }, "Preview block"),
      h("button", { name: "lift", value: "yes" }, "Preview unblock"),
      ui.quiet("Unblock lifts your own claim with this tag, on every device."),
    ),
  );
  addresses.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    fields.requestSubmit();
  };

  async function load() {
    const filters = { search: `block:${session.name}:` };
    const { policies, total } = await get("policies", { ...filters, limit: MOST_CLAIMS });
    show(
      own,
      h("h2", {}, "Your blocks"),
      total ? policyTable("Your blocks", policies) : ui.quiet("You have none."),
      total > policies.length && ui.link("policies", `All ${ui.number(total)}`, filters),
    );
  }

  return { title, parts: [fields, own], load };
}

function submit({ addresses, ttl, way, targets, tag, lift }) {
  const claims = { addresses: words(addresses), tag: tag || undefined, destination: way === "to" };
  const subject = `traffic ${way} ${ui.some(claims.addresses, 3)}`;
  if (lift) return change({ title: `Unblock ${subject}`, verb: "Unblock", method: "DELETE", target: "blocks", query: claims });
  const body = { ...claims, ttl: ttl || undefined, targets: targets ? words(targets) : undefined };
  const lasting = ttl ? ` for ${ttl}` : session.role === "agent" ? "" : " with no expiry";
  change({ title: `Block ${subject}${lasting}`, verb: "Block", method: "POST", target: "blocks", body });
}
