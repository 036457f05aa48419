//! The web console: the files of `console/`, inside the binary.

use actix_web::http::{StatusCode, header};
use actix_web::{HttpRequest, HttpResponse};

use super::api::ApiError;
use super::http::no_route;

/// Only the console's own files load, no page may frame it, and no script can turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

/// Its content type, and its content.
fn file(path: &str) -> Option<(&'static str, &'static str)> {
    macro_rules! assets {
        ($content_type:literal: $($name:literal),+) => {$(
            if path == concat!("/console/", $name) {
                return Some(($content_type, include_str!(concat!("../../console/", $name))));
            }
        )+};
    }
    assets!("image/svg+xml": "icon.svg");
    assets!("text/css; charset=utf-8": "backstage.css", "base.css", "studio.css");
    assets!("text/javascript; charset=utf-8":
        "api.js", "capture.js", "chat.js", "conversation.js", "dom.js", "graph.js", "layout.js", "main.js",
        "microphone.js", "player.js", "realtime.js", "speech.js", "trace.js", "video.js", "waterfall.js"
    );
    (path == "/").then_some(("text/html; charset=utf-8", include_str!("../../console/index.html")))
}

pub async fn handle(request: HttpRequest) -> Result<HttpResponse, ApiError> {
    let Some((content_type, content)) = file(request.path()) else { return no_route(StatusCode::NOT_FOUND, &request) };
    Ok(HttpResponse::Ok()
        .content_type(content_type)
        .insert_header((header::CONTENT_SECURITY_POLICY, POLICY))
        .insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        // Modules of two versions must not meet after an upgrade.
        .insert_header((header::CACHE_CONTROL, "no-cache"))
        .body(content))
}
