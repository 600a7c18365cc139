// A list of lines that draws only those in view. Its source has `text(n)`, `content(n)` and `style(n)` for each line,
// and may have `gutter(n)`, `choose(n)`, `all()` and `scrolled()`.

const LINE_HEIGHT = 18;
const SPARE_LINES = 10;

class Lines {
  constructor(label, source) {
    Object.assign(this, { source, count: 0, cursor: 0, rows: new Map(), widest: 0 });
    this.content = html("div");
    const attributes = { class: "lines", tabindex: 0, role: "listbox", "aria-label": label };
    this.element = html("div", { ...attributes, onscroll: () => this.draw(), onkeydown: (e) => this.press(e) }, this.content);
    this.element.onfocus = () => this.element.matches(":focus-visible") && this.move(this.isInView(this.cursor) ? this.cursor : this.top);
    new ResizeObserver(() => this.draw()).observe(this.element);
    document.addEventListener("copy", (event) => this.copy(event));
  }

  get top() {
    return clamp(Math.ceil(this.element.scrollTop / LINE_HEIGHT), 0, this.count - 1);
  }

  get height() {
    return Math.floor(this.element.clientHeight / LINE_HEIGHT);
  }

  isInView(n) {
    return n >= this.top && n < this.top + this.height;
  }

  // For when the lines or their marks have changed.
  reset(count) {
    Object.assign(this, { count, widest: 0 });
    this.rows.clear();
    this.content.replaceChildren();
    this.content.style.height = `${count * LINE_HEIGHT}px`;
    this.draw();
  }

  // Rows that stay are not built again, and those where the browser's selection ends stay, so scrolling keeps it.
  draw(held = this.selectedEnds()?.map(({ n }) => n) ?? []) {
    const inView = range(Math.max(this.top - SPARE_LINES, 0), Math.min(this.top + this.height + SPARE_LINES, this.count));
    const wanted = new Set([...inView, ...held].sort((a, b) => a - b));
    for (const [n, row] of this.rows) if (!wanted.has(n) && this.rows.delete(n)) row.remove();
    let previous = -1;
    for (const n of wanted) {
      if (!this.rows.has(n)) {
        const row = this.build(n);
        previous < 0 ? this.content.prepend(row) : this.rows.get(previous).after(row);
      }
      const row = this.rows.get(n);
      row.className = `line ${this.source.style(n)} ${n === this.cursor ? "cursor" : ""}`;
      row.ariaSelected = row.classList.contains("selected");
      row.style.marginTop = `${(n - previous - 1) * LINE_HEIGHT}px`;
      previous = n;
    }
    this.content.style.width = `${this.widest + 8}ch`;
    this.element.ariaActiveDescendantElement = this.rows.get(this.cursor);
    this.source.scrolled?.();
  }

  build(n) {
    const onclick = () => getSelection().isCollapsed && this.source.choose?.((this.cursor = n));
    const row = html("div", { role: "option", "data-n": n, "data-gutter": this.source.gutter?.(n) || null, onclick }, this.source.content(n));
    this.widest = Math.max(this.widest, row.textContent.length);
    this.rows.set(n, row);
    return row;
  }

  // Brings a line into view, and with `toMark` the first match in it.
  reveal(n, toMark = false) {
    const { element } = this;
    this.cursor = n;
    if (n < this.top || n > this.top + this.height * 0.7) element.scrollTop = (n - Math.round(this.height / 4)) * LINE_HEIGHT;
    element.scrollLeft = 0;
    this.draw();
    // A match has a mark in each token that it touches.
    const [first, ...others] = [...(this.rows.get(n)?.querySelectorAll("mark") ?? [])].map((mark) => mark.getBoundingClientRect());
    if (!toMark || !first) return;
    const right = others.reduce((end, box) => (box.left - end < 1 ? box.right : end), first.right);
    const edge = element.getBoundingClientRect().left;
    if (right - edge > element.clientWidth - 12) element.scrollLeft = first.left - edge - 24;
  }

  move(n) {
    const { element } = this;
    this.cursor = clamp(n, 0, this.count - 1);
    const top = this.cursor * LINE_HEIGHT;
    element.scrollTop = clamp(element.scrollTop, top + LINE_HEIGHT - element.clientHeight, top);
    this.draw();
  }

  press(event) {
    if (event.key === "a" && (event.ctrlKey || event.metaKey) && this.count) {
      event.preventDefault();
      return this.selectText(...(this.source.all?.() ?? [0, this.count - 1]));
    }
    const by = (lines) => () => this.move((this.isInView(this.cursor) ? this.cursor : this.top) + lines);
    const choose = () => this.count && this.source.choose?.(this.cursor);
    keys({
      ArrowUp: by(-1), ArrowDown: by(1), PageUp: by(-this.height), PageDown: by(this.height),
      Home: () => this.move(0), End: () => this.move(this.count), Enter: choose, " ": choose,
    })(event);
  }

  selectText(first, last) {
    this.draw([first, last]);
    const end = this.rows.get(last);
    getSelection().setBaseAndExtent(this.rows.get(first), 0, end, end.childNodes.length);
  }

  // The line and the column at either end of the browser's selection, if both are in this list.
  selectedEnds() {
    const selection = getSelection();
    if (!selection.rangeCount) return null;
    const { startContainer, startOffset, endContainer, endOffset } = selection.getRangeAt(0);
    const ends = [[startContainer, startOffset], [endContainer, endOffset]].map(([node, offset], isEnd) => {
      if (!this.content.contains(node)) return null;
      if (node === this.content) {
        const row = node.children[offset - isEnd];
        return row && { n: Number(row.dataset.n), column: isEnd ? Infinity : 0 };
      }
      const row = (node.closest ? node : node.parentElement).closest("[data-n]");
      const before = new Range();
      before.setStart(row, 0);
      before.setEnd(node, offset);
      return { n: Number(row.dataset.n), column: before.toString().length };
    });
    return ends.every(Boolean) ? ends : null;
  }

  // The browser would copy only the lines that are drawn.
  copy(event) {
    const [start, end] = this.selectedEnds() ?? [];
    if (!start || start.n >= end.n) return;
    const lines = range(start.n, end.n + 1).map((n) => this.source.text(n));
    lines[0] = lines[0].slice(start.column);
    lines.push(lines.pop().slice(0, end.column));
    event.clipboardData.setData("text/plain", lines.join("\n"));
    event.preventDefault();
  }
}
