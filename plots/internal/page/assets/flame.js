// The peak as a flame graph, callers on top. Choosing a bar widens it to the whole page.

const FLAME_ROW = 22;
const NARROWEST_BAR = 0.002; // of the page's width

class Flame {
  constructor(box, root) {
    this.box = box;
    this.root = root;
    const link = (node) => node.children?.forEach((child) => link(Object.assign(child, { parent: node })));
    link(root);
    this.widen(root);
    box.addEventListener("keydown", (event) => this.onKey(event));
  }

  widen(chosen) {
    this.bars = new Map();
    const ancestors = [];
    for (let node = chosen.parent; node; node = node.parent) ancestors.unshift(node);
    ancestors.forEach((node, depth) => this.addBar(node, depth, 0, 1));

    let deepest = 0;
    const place = (node, depth, left) => {
      const width = node.bytes / (chosen.bytes || 1);
      if (node !== chosen && width < NARROWEST_BAR) return width;
      this.addBar(node, depth, left, node === chosen ? 1 : width);
      deepest = Math.max(deepest, depth);
      for (const child of node.children ?? []) left += place(child, depth + 1, left);
      return width;
    };
    place(chosen, ancestors.length, 0);
    this.bars.get(chosen).tabIndex = 0;
    this.box.style.height = `${(deepest + 1) * FLAME_ROW}px`;
    this.box.replaceChildren(...this.bars.values());
  }

  addBar(node, depth, left, width) {
    const share = ((100 * node.bytes) / (this.root.bytes || 1)).toFixed(1);
    const bar = element("button", "", width > 0.02 ? `${node.name} · ${formatBytes(node.bytes)}` : "");
    bar.dataset.tip = [node.name, node.detail, `${formatBytes(node.bytes)}, ${share}% of the peak`].filter(Boolean).join("\n");
    bar.ariaLabel = bar.dataset.tip;
    bar.tabIndex = -1;
    Object.assign(bar.style, { left: `${100 * left}%`, width: `${100 * width}%`, top: `${depth * FLAME_ROW}px` });
    bar.style.setProperty("--tint", tint(node.color));
    bar.addEventListener("click", () => {
      this.widen(node);
      this.bars.get(node).focus();
    });
    bar.addEventListener("focus", () => {
      this.focused = node;
      const { left: x, bottom: y } = bar.getBoundingClientRect();
      if (bar.matches(":focus-visible")) tip.show(x, y - 12, bar.dataset.tip);
    });
    this.bars.set(node, bar);
  }

  onKey(event) {
    const node = this.focused;
    const siblings = node.parent?.children ?? [];
    const moves = {
      ArrowUp: node.parent,
      ArrowDown: node.children?.find((child) => this.bars.has(child)),
      ArrowLeft: siblings[siblings.indexOf(node) - 1],
      ArrowRight: siblings[siblings.indexOf(node) + 1],
      Escape: this.root,
    };
    if (!(event.key in moves)) return;
    event.preventDefault();
    if (event.key === "Escape") this.widen(this.root);
    this.bars.get(moves[event.key])?.focus();
  }
}

const peakChoice = document.getElementById("peak-choice");
const peakViews = document.querySelectorAll(".peak");

function showPeak() {
  const chosen = peakChoice.selectedIndex;
  peakViews.forEach((view, i) => (view.hidden = i !== chosen));
  const box = peakViews[chosen].querySelector(".flame");
  if (!box.hasChildNodes()) new Flame(box, data.flames[chosen]);
}

if (peakChoice) {
  peakChoice.addEventListener("change", showPeak);
  showPeak();
}
