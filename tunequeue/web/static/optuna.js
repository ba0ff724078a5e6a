// Runs within the Optuna dashboard, and leads from it to the pages of the pool.

// What goes below a trial's heading: its error, and a link to its output. `jsx` is React's, for which text is text.
function tunequeueTrial(jsx, trial) {
  const error = trial.user_attrs.find((attr) => attr.key === "tunequeue:error")?.value;
  const frame = { padding: 12, borderLeft: "4px solid #d32f2f", background: "#d32f2f18" };
  const wrapped = { whiteSpace: "pre-wrap", overflowWrap: "anywhere", maxHeight: "50vh", overflow: "auto" };
  const href = `/pool/studies/${trial.study_id}/trials/${trial.number}`;
  return jsx("div", {
    style: { marginBottom: 16, maxWidth: "max(100vw - 320px, 280px)" },
    children: [
      error ? jsx("pre", { tabIndex: 0, style: { ...frame, ...wrapped }, children: error }, "error") : null,
      jsx("a", { href, style: { color: "inherit" }, children: "Its output, curves and files" }, "link"),
    ],
  });
}

{
  const link = Object.assign(document.createElement("a"), { href: "/pool", textContent: "Pool: workers, runs and logs" });
  link.style.cssText = `position: fixed; right: 20px; bottom: 16px; z-index: 1250; padding: 8px 14px;
    border-radius: 18px; font: 14px system-ui, sans-serif; color: #fff; background: #16283b; border: 1px solid #fff`;
  document.body.append(link);
}
