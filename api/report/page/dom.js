// Building elements. Whatever comes from the report reaches the page as a text node or a property, never as markup.

function decorate(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null) node.append(child);
  return node;
}

const html = (tag, attributes = {}, ...children) => decorate(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  decorate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const span = (style, ...children) => html("span", { class: style }, ...children);
const key = (colour, text) => html("span", { class: "key", style: `--swatch: var(--${colour})` }, text);
const notice = (text) => html("p", { class: "notice" }, text);

function fill(node, ...children) {
  node.replaceChildren();
  decorate(node, {}, children);
}

// Pairs of a term and its value. Those without a value are left out.
const definitions = (pairs) =>
  html("dl", {}, pairs.filter(([, value]) => value).map(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]));

// A handler for `onkeydown`, from the actions of plain keys.
const keys = (actions) => (event) => {
  if (!Object.hasOwn(actions, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  actions[event.key](event);
};
