#!/bin/sh
# Builds JobCardHost.app with its Quick Look extension, and registers it. Needs Xcode or its command line tools.
#
#   macos/build.sh [FOLDER]    FOLDER is where the app goes, by default ~/Applications
#
# It is signed for this Mac alone, unless BOP_SIGNING_IDENTITY names a certificate.
set -eu

if [ "$(uname -s)" != Darwin ]; then
    echo "error: the app can only be built on a Mac" >&2
    exit 1
fi

source=$(cd "$(dirname "$0")" && pwd)
folder=${1:-$HOME/Applications}
identity=${BOP_SIGNING_IDENTITY:--}
lsregister=/System/Library/Frameworks/CoreServices.framework/Frameworks/LaunchServices.framework/Support/lsregister
staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
app=$staging/JobCardHost.app
extension=Contents/PlugIns/bop.appex

# Takes the folder of sources, which also names the module and the program, the bundle, and options for swiftc.
build() {
    name=$1 bundle=$2
    shift 2
    mkdir -p "$bundle/Contents/MacOS"
    cp "$source/$name/Info.plist" "$bundle/Contents/"
    xcrun swiftc -O -swift-version 5 -target "$(uname -m)-apple-macos12.0" -module-name "$name" "$@" \
        "$source/$name/"*.swift -o "$bundle/Contents/MacOS/$name"
}

build JobCardHost "$app"
# An extension has no main of its own, and starts at Foundation's.
build bop "$app/$extension" -parse-as-library -application-extension -Xlinker -e -Xlinker _NSExtensionMain

# From the inside out: --deep would take the extension's entitlements, and without them it is never loaded.
codesign --force --sign "$identity" --entitlements "$source/bop/bop.entitlements" "$app/$extension"
codesign --force --sign "$identity" "$app"
codesign --verify --deep --strict "$app"

mkdir -p "$folder"
installed=$(cd "$folder" && pwd)/JobCardHost.app
rm -rf "$installed"
ditto "$app" "$installed"
"$lsregister" -f "$installed"
pluginkit -a "$installed/$extension"
echo "$installed is built and registered."
