//! The web console: the files of `console/`, inside the binary.

use actix_web::HttpResponse;
use actix_web::http::header;
use actix_web::web::{self, ServiceConfig};

use super::http::resource;

/// Only the console's own files load, no page may frame it, and no script can turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

pub fn routes(config: &mut ServiceConfig) {
    macro_rules! assets {
        ($content_type:literal: $($name:literal),+) => {$(
            serve(config, concat!("/console/", $name), $content_type, include_str!(concat!("../../console/", $name)));
        )+};
    }
    serve(config, "/", "text/html; charset=utf-8", include_str!("../../console/index.html"));
    assets!("image/svg+xml": "icon.svg");
    assets!("text/css; charset=utf-8": "backstage.css", "base.css", "studio.css");
    assets!("text/javascript; charset=utf-8":
        "api.js", "capture.js", "chat.js", "conversation.js", "dom.js", "graph.js", "layout.js", "main.js",
        "microphone.js", "player.js", "realtime.js", "speech.js", "trace.js", "video.js", "waterfall.js"
    );
}

fn serve(config: &mut ServiceConfig, path: &str, content_type: &'static str, content: &'static str) {
    let respond = move || async move {
        HttpResponse::Ok()
            .content_type(content_type)
            .insert_header((header::CONTENT_SECURITY_POLICY, POLICY))
            .insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
            // Modules of two versions must not meet after an upgrade.
            .insert_header((header::CACHE_CONTROL, "no-cache"))
            .body(content)
    };
    config.service(resource(path, web::get().to(respond)));
}
