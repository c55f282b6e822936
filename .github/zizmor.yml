rules:
  unpinned-uses:
    config:
      policies:
        # A commit cannot name itself. Users pin this action by commit in their own copies.
        org/train-acceptance/*: ref-pin
        "*": hash-pin
  # actionlint and act do not know the `$/` syntax that this audit asks for.
  self-repository:
    disable: true
