"""Checks what can be checked of macos/ without a Mac: the Swift's syntax, and that the rest agrees."""

import plistlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tree_sitter_swift
from openstep_parser import OpenStepDecoder  # type: ignore[import-untyped]
from tree_sitter import Language, Parser

MACOS = Path(__file__).parent.parent / "macos"
# The fields in which an object of an Xcode project names others.
REFERENCES = {
    "buildConfigurationList",
    "buildConfigurations",
    "buildPhases",
    "children",
    "containerPortal",
    "dependencies",
    "fileRef",
    "files",
    "mainGroup",
    "productRefGroup",
    "productReference",
    "remoteGlobalIDString",
    "target",
    "targetProxy",
    "targets",
}
PLUG_INS = "13"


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


def read_project() -> Any:
    """The project's root, with each reference replaced by the object that it names."""
    project = OpenStepDecoder.ParseFromString((MACOS / "JobCardHost.xcodeproj/project.pbxproj").read_text())
    objects, unused = project["objects"], set(project["objects"])

    def resolve(name: Any) -> Any:
        if isinstance(name, list):
            return [resolve(each) for each in name]
        assert name in objects, f"the project has no object {name}"
        found = objects[name]
        if name in unused:
            unused.remove(name)
            found.update({field: resolve(found[field]) for field in REFERENCES & found.keys()})
        return found

    root = resolve(project["rootObject"])
    assert not unused, f"nothing in the project leads to {unused}"
    return root


def locate(item: Any, folder: Path) -> Iterator[Path]:
    """The source files in a group. Each is given its whole path, as `location`."""
    item["location"] = folder / item.get("path", "")
    if item["isa"] == "PBXFileReference" and item["sourceTree"] == "<group>":
        yield item["location"]
    for child in item.get("children", []):
        yield from locate(child, item["location"])


def settings_of(owner: Any) -> Any:
    configurations = owner["buildConfigurationList"]
    (only,) = configurations["buildConfigurations"]
    assert only["name"] == configurations["defaultConfigurationName"] == "Release"
    return only["buildSettings"]


def check_target(project: Any, target: Any, kind: str, suffix: str) -> None:
    name, script = target["name"], (MACOS / "build.sh").read_text()
    settings = settings_of(project) | settings_of(target)
    settings = {key: value.replace("$(TARGET_NAME)", name) for key, value in settings.items()}
    assert target["productType"] == f"com.apple.product-type.{kind}"
    assert target["productReference"]["path"] == f"{name}.{suffix}"
    compiled = {file["fileRef"]["location"] for file in target["buildPhases"][0]["files"]}
    assert compiled == set(MACOS.glob(f"{name}/*.swift"))

    info = plist(settings["INFOPLIST_FILE"])
    assert settings["PRODUCT_NAME"] == info["CFBundleExecutable"] == name
    assert settings["PRODUCT_BUNDLE_IDENTIFIER"] == info["CFBundleIdentifier"]
    assert settings["MACOSX_DEPLOYMENT_TARGET"] == info["LSMinimumSystemVersion"]
    entitlements = [str(file.relative_to(MACOS)) for file in MACOS.glob(f"{name}/*.entitlements")]
    assert settings.get("CODE_SIGN_ENTITLEMENTS", "").split() == entitlements
    for words in [
        f"swiftc {settings['SWIFT_OPTIMIZATION_LEVEL']} ",
        f"-swift-version {settings['SWIFT_VERSION'].removesuffix('.0')} ",
        f'-apple-macos{settings["MACOSX_DEPLOYMENT_TARGET"]}"',
        f"${{BOP_SIGNING_IDENTITY:-{settings['CODE_SIGN_IDENTITY']}}}",
        *(f'--entitlements "$source/{file}"' for file in entitlements),
    ]:
        assert words in script, f"build.sh differs from the project, as it lacks {words}"


def check_project() -> None:
    project = read_project()
    sources = {file for target in project["targets"] for file in MACOS.glob(f"{target['name']}/[!.]*")}
    assert set(locate(project["mainGroup"], MACOS)) == sources
    host, preview = project["targets"]
    check_target(project, host, "application", "app")
    check_target(project, preview, "app-extension", "appex")

    (dependency,) = host["dependencies"]
    assert dependency["target"] is dependency["targetProxy"]["remoteGlobalIDString"] is preview
    _, embedding = host["buildPhases"]
    (embedded,) = embedding["files"]
    assert embedding["dstSubfolderSpec"] == PLUG_INS and embedded["fileRef"] is preview["productReference"]


if __name__ == "__main__":
    check_swift()
    check_plists()
    check_project()
