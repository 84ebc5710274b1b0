// Elements belong together by data-op (an op of the first level), data-line and data-kernel.
"use strict";

const MARKED = "[data-op], [data-line], [data-kernel]";
const areas = [...document.querySelectorAll(".pane, svg, table")].map((area) => ({
  area,
  marked: [...area.querySelectorAll(MARKED)],
}));

/** The ops that a click means: its own, or all those of a source line or of a kernel. */
function opsOf(clicked) {
  const { op, line, kernel } = clicked.dataset;
  const everything = areas.flatMap(({ marked }) => marked);
  if (kernel) return everything.filter((each) => kernelAround(each) === kernel);
  return op ? [clicked] : everything.filter((each) => each.dataset.line === line);
}

const enclosing = new Map();
for (const { area, marked } of areas) {
  let kernel;
  for (const each of area.matches(".pane") ? marked : []) {
    if (/^\S/.test(each.textContent)) kernel = each.dataset.kernel;
    enclosing.set(each, kernel);
  }
}
const kernelAround = (each) => each.dataset.kernel ?? enclosing.get(each);

function light(clicked) {
  const ops = opsOf(clicked);
  const all = (key) => new Set(ops.map((each) => each.dataset[key]).filter(Boolean));
  const [numbers, families, lines] = ["op", "family", "line"].map(all);
  const { kernel } = clicked.dataset;
  const kernels = new Set(kernel ? [kernel] : []);
  const lit = areas.map(({ area, marked }) => {
    if (kernel && marked.some((each) => each.dataset.kernel)) {
      return marked.filter((each) => kernelAround(each) === kernel);
    }
    const isSource = area.id === "level-source";
    const heirs = marked.filter(({ dataset }) => (isSource ? lines.has(dataset.line) : numbers.has(dataset.op)));
    // Equal kernels are written once, with the ops of the first of them.
    const inKernels = marked.filter((each) => enclosing.get(each) && families.has(each.dataset.family));
    const found = heirs.some((each) => enclosing.get(each)) ? heirs : [...inKernels, ...heirs];
    if (!kernel) found.forEach((each) => kernels.add(kernelAround(each)));
    return found;
  });
  kernels.delete(undefined);
  areas.forEach(({ area, marked }, at) => {
    const strong = new Set(lit[at]);
    for (const each of marked) {
      const isKernel = kernels.has(each.dataset.kernel);
      if (isKernel && !each.dataset.op) strong.add(each);
      each.classList.toggle("lit", strong.has(each));
      each.classList.toggle("near", isKernel && !strong.has(each));
    }
    if (!area.matches(".pane")) return;
    area.querySelector("h3 span").textContent = `${strong.size} lit`;
    if (!area.contains(clicked)) reveal(area);
  });
}

function reveal(pane) {
  const first = pane.querySelector(".lit") ?? pane.querySelector(".near");
  if (!first) return;
  const rows = pane.querySelector(".rows");
  rows.scrollTop = first.offsetTop - rows.clientHeight / 4;
}

document.addEventListener("click", ({ target }) => {
  const clicked = target.closest(MARKED);
  if (clicked) light(clicked);
});

for (const box of document.querySelectorAll("nav input")) {
  const pane = document.getElementById(`level-${box.value}`);
  const show = () => {
    pane.hidden = !box.checked;
    reveal(pane);
  };
  box.addEventListener("change", show);
  show();
}
