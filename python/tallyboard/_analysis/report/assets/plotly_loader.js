// Starts plotly.js, which takes longer than all else. As a script of its own, it is compiled on
// another thread, so the findings and the table need not wait for it.

const { document } = globalThis;

// Asks Chromium to compile it in one pass. Compiling on demand parses 5 MB again and again.
const HINT = "//# allFunctionsCalledOnLoad\n";

/** A promise of the `Plotly` object. */
export const plotlyLoaded = new Promise((resolve, reject) => {
  const source = document.getElementById("plotly").textContent;
  const script = document.createElement("script");
  script.src = URL.createObjectURL(new Blob([HINT, source], { type: "text/javascript" }));
  const restore = withoutEmptyStackTraces();
  script.onload = () => {
    restore();
    resolve(globalThis.Plotly);
  };
  script.onerror = reject;
  document.head.append(script);
});

/**
 * While it starts, plotly makes an `Error` with no message, and never throws it. If developer tools
 * or a test driver are attached, its stack trace makes Chromium parse all of plotly three more times.
 */
function withoutEmptyStackTraces() {
  const original = Error;
  const construct = (target, given, kind) =>
    given.length ? Reflect.construct(target, given, kind) : Object.create(kind.prototype);
  globalThis.Error = new Proxy(original, { construct });
  return () => Object.assign(globalThis, { Error: original });
}
