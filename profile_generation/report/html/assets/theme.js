// The theme is the system's until the reader switches it. It is set here, before the first paint.
(() => {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const paper = matchMedia("print");
  const key = "profile_generation.theme";
  let chosen = null;
  let printing = false;
  // A sandboxed frame, such as a CI's preview, has no storage. There the choice lasts until a reload.
  try {
    chosen = localStorage.getItem(key);
  } catch {}

  const apply = () => {
    const theme = printing || paper.matches ? "light" : (chosen ?? (system.matches ? "dark" : "light"));
    if (theme === root.dataset.theme) return;
    root.dataset.theme = theme;
    dispatchEvent(new Event("themechange"));
  };
  apply();
  system.addEventListener("change", apply);
  paper.addEventListener("change", apply);
  for (const name of ["beforeprint", "afterprint"]) {
    addEventListener(name, () => {
      printing = name === "beforeprint";
      apply();
    });
  }
  addEventListener("click", ({ target }) => {
    if (target.id !== "theme") return;
    chosen = root.dataset.theme === "dark" ? "light" : "dark";
    apply();
    try {
      localStorage.setItem(key, chosen);
    } catch {}
  });
})();
