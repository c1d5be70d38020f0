// What contents.py has gathered.

const { document } = globalThis;

export const contents = JSON.parse(document.getElementById("contents").textContent);

export const runs = contents.runs.map(({ name, hparams }) => ({ name, hparams: new Map(hparams) }));

export const warnings = contents.findings.filter((finding) => finding.level === "warning");

/** The name of a run's directory that has layers or histograms. */
export function sourceName({ run, role }) {
  return role && !role.startsWith("train") ? `${runs[run].name} (${role})` : runs[run].name;
}
