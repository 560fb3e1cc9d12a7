"""lmdeploy's two engines, TurboMind and PyTorch, from release 0.2 on."""
