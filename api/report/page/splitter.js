// Cards side by side, with a handle between each two that drags, or moves with the arrow keys.

const NARROWEST_CARD = 120;

// Each card's `flex-grow` is its share of the width. `resized` gets those when a move ends.
function sideBySide(cards, resized = () => {}) {
  const isOpen = (card) => !card.classList.contains("folded");
  const widthOf = (card) => card.getBoundingClientRect().width;
  const finish = () => resized(cards.map((card) => Math.round(card.style.flexGrow)));

  function move(position, distance) {
    const [left, right] = [cards.slice(0, position).findLast(isOpen), cards.slice(position).find(isOpen)];
    if (!left || !right) return;
    const widths = new Map(cards.map((card) => [card, isOpen(card) ? widthOf(card) : 2 * NARROWEST_CARD]));
    const shift = clamp(distance, NARROWEST_CARD - widths.get(left), widths.get(right) - NARROWEST_CARD);
    widths.set(left, widths.get(left) + shift).set(right, widths.get(right) - shift);
    for (const [card, width] of widths) card.style.flexGrow = width;
  }

  function handle(position) {
    const by = (distance) => () => {
      move(position, distance);
      finish();
    };
    const element = html("div", {
      class: "splitter", role: "separator", tabindex: 0, "aria-orientation": "vertical", "aria-label": "Resize",
      onkeydown: keys({ ArrowLeft: by(-40), ArrowRight: by(40) }),
      onpointerdown: (event) => element.setPointerCapture(event.pointerId),
      onpointermove: (event) => {
        const { left, width } = element.getBoundingClientRect();
        if (element.hasPointerCapture(event.pointerId)) move(position, event.clientX - left - width / 2);
      },
      onpointerup: finish,
    });
    return element;
  }

  return html("div", { class: "row" }, cards.map((card, n) => [n ? handle(n) : null, card]));
}
