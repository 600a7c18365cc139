// Tables that sort and filter, by the state's `sort` and `q`. A column has a `title` and a `value`, and may say how
// to `show` the value. One without any values is left out.

const number = (title, value, show, more) => ({ title, value, show, numeric: true, ...more });

class Table {
  constructor(page, rows, columns, { empty, sort, style = "" }) {
    Object.assign(this, { usualSort: sort });
    this.columns = columns.filter((column) => rows.some((row) => column.value(row) != null));
    for (const column of this.columns) column.largest = column.bars ? most(rows, column.value) : 0;
    this.rows = rows.map((row) => ({ row, element: html("tr", {}, this.columns.map((c) => this.cell(row, c))) }));
    this.heads = this.columns.map((column) => {
      const onclick = () => page.change({ sort: this.nextSort(column) });
      return html("th", { class: column.numeric && "numeric" }, html("button", { title: column.help, onclick }, column.title));
    });
    this.body = html("tbody");
    this.nothing = notice("");
    this.empty = empty;
    const table = html("table", {}, html("thead", {}, html("tr", {}, this.heads)), this.body);
    this.element = html("div", { class: `card scrolls ${style}` }, rows.length ? table : null, this.nothing);
  }

  cell(row, column) {
    const value = column.value(row);
    const style = column.largest ? `--share: ${(100 * value) / column.largest}%` : null;
    const shown = value == null ? "" : (column.show?.(value, row) ?? String(value));
    return html("td", { class: column.numeric && "numeric", style }, shown);
  }

  // A sort is a column's title, after a minus sign if it descends. A third click restores the usual order.
  nextSort({ title, numeric }) {
    const [first, second] = numeric ? [`-${title}`, title] : [title, `-${title}`];
    return this.sorted === first ? second : this.sorted === second ? null : first;
  }

  sort(sort) {
    this.sorted = sort;
    const sign = sort.startsWith("-") ? -1 : 1;
    const column = this.columns.find(({ title }) => title === sort.replace(/^-/, ""));
    this.heads.forEach((head, n) => (head.ariaSort = this.columns[n] !== column ? null : sign < 0 ? "descending" : "ascending"));
    const order = column?.numeric
      ? (a, b) => (a ?? -1) - (b ?? -1)
      : (a, b) => String(a ?? "").localeCompare(b ?? "", "en", { numeric: true });
    const rows = column ? this.rows.toSorted((a, b) => sign * order(column.value(a.row), column.value(b.row))) : this.rows;
    fill(this.body, rows.map(({ element }) => element));
  }

  // Gives what the search box says. By default a row stays if one of its cells matches.
  show(state, keeps) {
    const [sort, pattern] = [state.sort ?? this.usualSort ?? "", patternOf(state.q)];
    if (sort !== this.sorted) this.sort(sort);
    let count = 0;
    for (const { row, element } of this.rows) {
      const matches = !pattern || [...element.cells].some((cell) => pattern.test(cell.textContent));
      element.hidden = !(keeps ? keeps(row, matches) : matches);
      if (!element.hidden) count++;
    }
    this.nothing.hidden = count > 0;
    this.nothing.textContent = pattern && this.rows.length ? `No row here matches “${state.q.trim()}”.` : this.empty;
    return counted(count, "row");
  }

  // Marks one row as the current one, and brings it into view.
  point(current) {
    if (current === this.current) return;
    this.current = current;
    for (const { row, element } of this.rows) {
      element.ariaCurrent = row === current ? "true" : null;
      if (row === current) element.scrollIntoView({ block: "nearest" });
    }
  }
}
