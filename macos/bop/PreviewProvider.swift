// The Quick Look extension. Its sandbox lets it read the card and nothing else, so it shows the page that
// `bop icons` keeps there.

import QuickLookUI
import UniformTypeIdentifiers

final class PreviewProvider: QLPreviewProvider, QLPreviewingController {
    private static let undrawn: String = """
        <html style="font: 15px system-ui; color-scheme: light dark; text-align: center; margin-top: 30vh">
        This card has no preview yet. Run <code>bop icons --once</code> in its repository.
        """

    func providePreview(for request: QLFilePreviewRequest) async throws -> QLPreviewReply {
        let file: URL = request.fileURL.appendingPathComponent("QuickLook/Preview.html")
        let isDrawn: Bool = FileManager.default.fileExists(atPath: file.path)
        let page: Data = try isDrawn ? Data(contentsOf: file) : Data(Self.undrawn.utf8)
        return QLPreviewReply(dataOfContentType: .html, contentSize: CGSize(width: 1000, height: 720)) { reply in
            reply.stringEncoding = .utf8
            return page
        }
    }
}
