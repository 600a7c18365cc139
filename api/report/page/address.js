// What is on view is a state: a few strings, kept in the address. So it can be sent, reloaded and gone back to.

const addressedState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function addressOf(state) {
  const url = new URL(location.href);
  const entries = Object.entries(state).filter(([, value]) => value != null && value !== "");
  url.hash = new URLSearchParams(entries).toString().replace(/%3A|%2C|%2F/g, decodeURIComponent);
  return url.href;
}

// With `isStep`, Back undoes the change.
function record(state, isStep) {
  const address = addressOf(state);
  if (address !== location.href) history[isStep ? "pushState" : "replaceState"](null, "", address);
}

// The browser keeps clicks that ask for a new tab or window.
const onPlainClick = (action) => (event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  action();
};
