"""Small projects whose sdists build with no index: each brings its own backend."""

import io
import tarfile

BACKEND = """
import base64, hashlib, pathlib, zipfile

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    files = {str(path): path.read_bytes() for path in pathlib.Path("lib").rglob("*") if path.is_file()}
    metadata = pathlib.Path("PKG-INFO").read_text()
    {statement}
    files["lib-1.0.dist-info/METADATA"] = metadata.encode()
    files["lib-1.0.dist-info/WHEEL"] = b"Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    record = "lib-1.0.dist-info/RECORD,,\\n"
    with zipfile.ZipFile(f"{wheel_directory}/lib-1.0-py3-none-any.whl", "w") as wheel:
        for name, content in files.items():
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
            record += f"{name},sha256={digest},{len(content)}\\n"
            wheel.writestr(name, content)
        wheel.writestr("lib-1.0.dist-info/RECORD", record)
    return "lib-1.0-py3-none-any.whl"
"""


def sdist(folder, sources, *, statement="pass", metadata="", name="lib"):
    """`statement` runs in its build, and may change `files` and `metadata`."""
    files = sources | {
        "PKG-INFO": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{metadata}",
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": BACKEND.replace("{statement}", statement),
    }
    folder.mkdir(exist_ok=True)
    with tarfile.open(path := folder / f"{name}-1.0.tar.gz", "w:gz") as archive:
        for member, text in files.items():
            entry = tarfile.TarInfo(f"{name}-1.0/{member}")
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return path
