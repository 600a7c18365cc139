// What a search found, and which of those is current. The state holds that as `match`, counted from 1.

class Matches {
  constructor(items = []) {
    this.items = items;
    this.index = 0;
  }

  get current() {
    return this.items[this.index];
  }

  get summary() {
    return this.items.length ? `${asInteger(this.index + 1)} of ${asInteger(this.items.length)}` : "no match";
  }

  show(state) {
    this.index = clamp((Number(state.match) || 1) - 1, 0, this.items.length - 1);
  }

  // The `match` that lies so many further on, around the ends.
  after(steps) {
    return this.items.length ? ((this.index + steps + this.items.length) % this.items.length) + 1 : null;
  }
}
