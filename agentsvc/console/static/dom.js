// Making elements, and updating them in place. Data only ever becomes text or an attribute's value.

const HANDLERS = ["onclick", "onsubmit"];
const LEFT_TO_THE_USER = new Set(["open"]);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...[children].flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** A part of a page that `show` keeps up to date. Forms stay outside it. */
export const region = () => h("div", { class: "stack", tabindex: -1 });

/** Change only what differs, so that focus, selected text and open details stay as they are. */
export function show(parent, ...children) {
  const hadFocus = parent.contains(document.activeElement);
  match(parent, h("div", {}, children));
  if (hadFocus && !parent.contains(document.activeElement)) parent.focus({ preventScroll: true });
}

/** Children by what they are: a `data-key`, or else their place among their like. */
function identified(parent) {
  const counts = new Map();
  return new Map(
    [...parent.childNodes].map((node) => {
      const kind = `${node.nodeName} ${node.dataset?.key ?? ""}`;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      return [`${counts.get(kind)} ${kind}`, node];
    }),
  );
}

function match(parent, model) {
  const held = identified(parent);
  const wanted = identified(model);
  for (const [id, node] of held) if (!wanted.has(id)) node.remove();
  let next = parent.firstChild;
  for (const [id, fresh] of wanted) {
    const node = held.has(id) ? update(held.get(id), fresh) : fresh;
    // To move the focused node would blur it. The nodes that it passes over are moved when their turn comes.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return node;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (LEFT_TO_THE_USER.has(name) || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  for (const name of HANDLERS) node[name] = fresh[name];
  match(node, fresh);
  return node;
}
