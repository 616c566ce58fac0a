// Shared DOM and HTTP helpers. Text is inserted only as text nodes, never as HTML.

export const byId = (id) => document.getElementById(id);

function populate(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
export const html = (tag, attributes, ...children) => populate(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

export const KEY_STORAGE_NAME = "patchbay-key";

// Fetches with the stored key. On an HTTP error, throws the gateway's message and status.
export async function callGateway(path, options = {}) {
  const key = sessionStorage.getItem(KEY_STORAGE_NAME);
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}
