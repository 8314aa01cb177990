// Showing the page that the address names: #/SECTION, or #/SECTION/NAME, with its filters as a query.
//
// A page is a function of { name, query, reload }. It returns its `title`, its `parts`, and a `load` that
// fills them. With `polls`, it is loaded every few seconds as well as after events.

import { h } from "./dom.js";
import { paced } from "./pace.js";
import { blockPage } from "./pages/block.js";
import { deploymentPage } from "./pages/deployment.js";
import { deploymentsPage } from "./pages/deployments.js";
import { devicesPage } from "./pages/devices.js";
import { policiesPage } from "./pages/policies.js";
import { policyPage } from "./pages/policy.js";
import { whyPage } from "./pages/why.js";

const SECTIONS = new Map([
  ["devices", [devicesPage]],
  ["policies", [policiesPage, policyPage]],
  ["why", [whyPage]],
  ["block", [blockPage]],
  ["deployments", [deploymentsPage, deploymentPage]],
]);
const main = document.querySelector("main");
let current;

export function route() {
  const [, asked, name, search] = location.hash.match(/^#\/(\w+)(?:\/([^?]+))?(\?.*)?$/) ?? [];
  const section = SECTIONS.has(asked) ? asked : "devices";
  const [all, one = all] = SECTIONS.get(section);
  const problem = h("p", { class: "notice bad", role: "alert" });
  const loader = paced(async () => {
    if (!problem.isConnected) return;
    let message = "";
    try {
      await page.load?.();
    } catch (error) {
      message = error.message;
    }
    if (problem.textContent !== message) problem.textContent = message;
  });
  const page = (name ? one : all)({
    name: name && new URLSearchParams(`name=${name.replaceAll("+", "%2B")}`).get("name"), // never throws
    query: Object.fromEntries(new URLSearchParams(search)),
    reload: loader.now,
  });

  current = { page, loader, problem };
  document.querySelector("dialog")?.close();
  document.title = `${page.title} · agentsvc`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  main.replaceChildren(h("h1", { tabindex: -1 }, page.title), problem, ...page.parts);
  scrollTo(0, 0);
  focusPage();
  loader.now();
}

export function focusPage() {
  (main.querySelector("[data-first]") ?? main.querySelector("h1")).focus();
}

export function refreshPage(isNews) {
  if (isNews || current.page.polls || current.problem.textContent) current.loader.soon();
}
