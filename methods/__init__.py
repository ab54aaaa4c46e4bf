"""Methods. Imports run one way: `builtin`, `toolkit`, `backbones`, `api`."""
