"""Checks what can be checked of macos/ without a Mac: the Swift's syntax, and that the plists agree."""

import plistlib
from pathlib import Path
from typing import Any

import tree_sitter_swift
from tree_sitter import Language, Parser

MACOS = Path(__file__).parent.parent / "macos"


def plist(name: str) -> Any:
    return plistlib.loads((MACOS / name).read_bytes())


def check_swift() -> None:
    parser = Parser(Language(tree_sitter_swift.language()))
    assert parser.parse(b"func broken() {").root_node.has_error
    sources = sorted(MACOS.glob("*/*.swift"))
    assert sources
    for source in sources:
        assert not parser.parse(source.read_bytes()).root_node.has_error, f"{source} has a syntax error"


def check_plists() -> None:
    host, preview = plist("JobCardHost/Info.plist"), plist("bop/Info.plist")
    assert (host["CFBundleIdentifier"], preview["CFBundleIdentifier"]) == ("sh.bop", "sh.bop.ql")
    # build.sh names each program, and its module, after its folder.
    assert (host["CFBundleExecutable"], preview["CFBundleExecutable"]) == ("JobCardHost", "bop")
    assert host["CFBundleURLTypes"][0]["CFBundleURLSchemes"] == ["bop"]

    extension = preview["NSExtension"]
    declared = [card["UTTypeIdentifier"] for card in host["UTExportedTypeDeclarations"]]
    assert declared == host["CFBundleDocumentTypes"][0]["LSItemContentTypes"] == ["sh.bop.card"]
    assert declared == extension["NSExtensionAttributes"]["QLSupportedContentTypes"]
    module, name = extension["NSExtensionPrincipalClass"].split(".")
    assert f"class {name}: QLPreviewProvider" in (MACOS / module / f"{name}.swift").read_text()
    assert plist("bop/bop.entitlements")["com.apple.security.app-sandbox"] is True


if __name__ == "__main__":
    check_swift()
    check_plists()
