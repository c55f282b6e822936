"""The one description of the model under test. Nothing else looks at a class, or matches a tensor's name.

`finding` has the rule for finding the model, `names` the rule for a tensor's name, and `roles` the rule for
its role. `Architecture`, `Adapters` and `Kernels` describe any torch module, and each module of `libraries`
overrides what its library does differently.
"""
