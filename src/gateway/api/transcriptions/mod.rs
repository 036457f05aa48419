//! `POST /v1/audio/transcriptions`

use actix_web::web::ServiceConfig;

pub fn routes(_: &mut ServiceConfig) {}
