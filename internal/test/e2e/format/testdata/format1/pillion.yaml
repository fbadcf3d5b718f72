environments:
  frozen:
    state: file://store
    keys: [file://test-only.key]
    history: {versions: 100, days: 36500}
