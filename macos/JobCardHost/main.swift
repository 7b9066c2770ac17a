// The host app. Its Info.plist declares the card type and the bop:// scheme, and it hands what it is asked to
// open to bop.

import AppKit

final class Delegate: NSObject, NSApplicationDelegate {
    private var isOpening: Bool = false

    func application(_ application: NSApplication, open urls: [URL]) {
        isOpening = true
        for url in urls {
            if url.isFileURL {
                // A card is a package, so Finder asks this app to open it.
                NSWorkspace.shared.activateFileViewerSelecting([url.appendingPathComponent("meta.json")])
            } else if let trouble: String = follow(url) {
                let alert = NSAlert()
                alert.messageText = "bop cannot open the link"
                alert.informativeText = trouble
                application.activate(ignoringOtherApps: true)
                alert.runModal()
            }
        }
        application.terminate(nil)
    }

    func applicationDidFinishLaunching(_ notification: Notification) {
        // Started by itself, it has nothing to do. A link can arrive just after the launch.
        DispatchQueue.main.asyncAfter(deadline: .now() + 5) {
            if !self.isOpening {
                NSApp.terminate(nil)
            }
        }
    }

    /// Returns what went wrong, if anything did.
    private func follow(_ link: URL) -> String? {
        let home: URL = FileManager.default.homeDirectoryForCurrentUser
        let handler: String = home.appendingPathComponent(".config/bop/open-link.sh").path
        guard FileManager.default.fileExists(atPath: handler) else {
            return "No board is registered. Run `bop open --register` in your repository."
        }
        let process = Process()
        let errors = Pipe()
        process.executableURL = URL(fileURLWithPath: "/bin/sh")
        process.arguments = [handler, link.absoluteString]
        process.standardError = errors
        do {
            try process.run()
        } catch {
            return error.localizedDescription
        }
        let complaint: Data = errors.fileHandleForReading.readDataToEndOfFile()
        process.waitUntilExit()
        return process.terminationStatus == 0 ? nil : String(decoding: complaint, as: UTF8.self)
    }
}

let delegate = Delegate()
NSApplication.shared.delegate = delegate
NSApplication.shared.run()
