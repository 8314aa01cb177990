// Every change to a policy: a dry run first, then the change itself, then what came of it.

import { call, get, NoAnswer, path } from "./api.js";
import { openDialog } from "./dialog.js";
import { h, region, show } from "./dom.js";
import { outcome } from "./outcome.js";
import { button, notice, quiet } from "./widgets.js";

const WAIT_SECONDS = 10;
const UNSURE = " The change may have been stored. Sending it again from here is safe.";

/** `more` may add to each reply of the API before it is shown. */
export function change({ title, verb, method, target, query = {}, body, headers = {}, more = (reply) => reply }) {
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const [message, details] = [h("div", { role: "status" }), region()];
  const confirm = button(`${verb} without the preview`, commit, { class: "primary" });
  const close = button("Cancel", () => dialog.close());
  const dialog = openDialog(title, message, details, h("footer", { class: "row" }, confirm, close));
  let isSent = false;

  const request = async (options, extra = {}) =>
    more(await call(method, target, { query: { ...query, ...options }, body, headers: { ...headers, ...extra } }));

  function present(reply, isPreview) {
    const [summary, ...rest] = outcome(reply, isPreview);
    show(message, summary);
    show(details, rest);
  }

  function finish() {
    if (document.activeElement === confirm) close.focus();
    confirm.remove();
    close.textContent = "Close";
  }

  async function preview() {
    show(message, quiet("Working out what would change…"));
    try {
      const reply = await request({ dry_run: true });
      if (isSent) return;
      present(reply, true);
      confirm.textContent = verb;
      if (reply.replies?.length === 0) finish();
    } catch (error) {
      if (isSent) return;
      show(message, notice("bad", error.message));
      if (error.status < 500) finish();
    }
  }

  async function commit() {
    if (confirm.ariaDisabled) return;
    isSent = true;
    confirm.ariaDisabled = "true";
    close.textContent = "Close";
    show(message, quiet("Sent. Waiting for the devices…"));
    try {
      present(await request({ wait: WAIT_SECONDS }, { "Idempotency-Key": key }), false);
      finish();
    } catch (error) {
      show(message, notice("bad", error.message, error instanceof NoAnswer && UNSURE));
      show(details);
      confirm.textContent = "Send again";
      confirm.ariaDisabled = null;
    }
  }

  preview();
}

/** The address in the name of a policy that /blocks made. */
export const blockedAddress = (name) =>
  name.match(/^block:[^:]+:[^:]+:(?:from|to):([\da-f.:_-]+)$/)?.[1].replace("_", "/");

/** Withdraw the version that is on the screen, and no later one. */
export function withdraw({ name, version }, address = blockedAddress(name)) {
  async function more(reply) {
    const others = address && (await get("policies", { address }).catch((error) => error));
    if (others instanceof Error) return { ...reply, notes: [...reply.notes, `other claims: ${others.message}`] };
    return { ...reply, remaining: others?.policies.filter((other) => other.is_block && other.name !== name) };
  }
  const headers = { "If-Match": `"${version}"` };
  change({ title: `Withdraw ${name}`, verb: "Withdraw", method: "DELETE", target: path`policies/${name}`, headers, more });
}
