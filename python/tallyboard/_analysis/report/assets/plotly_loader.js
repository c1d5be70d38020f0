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
  script.onload = () => resolve(globalThis.Plotly);
  script.onerror = reject;
  document.head.append(script);
});
