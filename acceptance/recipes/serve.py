"""The user's server. It trains nothing."""

from acceptance.recipes._recipe import Recipe


class Serve(Recipe):
    keys = ("serve",)
    lacking = "'recipe: serve' and the key 'serve' go together. Give both, or neither."


RECIPE = Serve()
