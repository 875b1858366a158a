"use strict";
// Shows a target's alternatives under the pointer or the focus. Data only ever becomes textContent.
const tip = document.getElementById("tip");

function add(parent, name, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(name), {className, textContent: text}));
}

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return (value >= 0.1 ? value.toFixed(1) : value.toPrecision(1)) + "%";
}

function show(target) {
  tip.hidden = !target;
  if (!target) return;
  const [position, logprob, entropy, own, entries] = JSON.parse(target.dataset.target);
  tip.replaceChildren();
  add(tip, "p", "", `position ${position} · logprob ${logprob.toFixed(3)} · entropy ${entropy.toFixed(2)}`);
  entries.forEach(([text, value], i) => {
    const line = add(tip, "div", i === own ? "own" : "");
    add(line, "bdi", "", text);
    add(add(line, "span", "track"), "span", "").style.width = 100 * Math.exp(value) + "%";
    add(line, "span", "", percent(value));
  });
  const at = target.getClientRects()[0], size = tip.getBoundingClientRect();
  const fitsBelow = at.bottom + size.height + 12 < innerHeight;
  const left = Math.min(at.left, document.documentElement.clientWidth - size.width - 8);
  tip.style.left = scrollX + Math.max(8, left) + "px";
  tip.style.top = scrollY + (fitsBelow ? at.bottom + 6 : at.top - size.height - 6) + "px";
}

for (const type of ["pointerover", "focusin"]) {
  document.addEventListener(type, event => show(event.target.closest("[data-target]")));
}
document.addEventListener("focusout", () => show(null));

// A row is one stop for Tab, and the arrow keys move within it.
document.addEventListener("keydown", event => {
  if (event.key === "Escape") show(null);
  const from = event.target.closest("[data-target]");
  if (!from || event.altKey || event.ctrlKey || event.metaKey) return;
  const all = [...from.parentElement.querySelectorAll("[data-target]")], i = all.indexOf(from);
  const to = all[{ArrowLeft: i - 1, ArrowRight: i + 1, Home: 0, End: all.length - 1}[event.key]];
  if (!to) return;
  event.preventDefault();
  for (const target of all) target.tabIndex = target === to ? 0 : -1;
  to.focus();
});
