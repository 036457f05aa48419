//! The HTTP server and its routes.

use std::net::TcpListener;
use std::sync::Arc;

use actix_web::body::MessageBody;
use actix_web::dev::{Server, ServiceRequest, ServiceResponse};
use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderName, HeaderValue};
use actix_web::middleware::{Next, from_fn};
use actix_web::web::{self, Data};
use actix_web::{App, Error, HttpMessage, HttpRequest, HttpResponse, HttpServer, Resource, Route};
use anyhow::Result;

use super::api::{ApiError, chat, images, operations, sockets, speech, traces, transcriptions, videos};
use super::{Access, Gateway, Origin, access, console};

/// Left to itself the kernel buffers minutes of audio for a client that has stopped reading.
const SEND_BUFFER_BYTES: usize = 128 << 10;

pub fn server(gateway: Arc<Gateway>, listener: TcpListener, access: Access) -> Result<Server> {
    rustix::net::sockopt::set_socket_send_buffer_size(&listener, SEND_BUFFER_BYTES)?;
    // A request that stalls fails, but only the kernel can end a connection on which nothing can be written.
    let stall_ms = gateway.pipeline.config.stall_seconds.get().saturating_add(2).saturating_mul(1000);
    rustix::net::sockopt::set_tcp_user_timeout(&listener, stall_ms.min(i32::MAX as u32))?;
    rustix::net::listen(&listener, 1024)?;
    let access = Data::new(access);
    let app = move || {
        App::new()
            .app_data(Data::from(gateway.clone()))
            .app_data(access.clone())
            .wrap(from_fn(access::guard))
            .wrap(access::cors(access.clone()))
            .wrap(from_fn(identify))
            .service(resource("/v1/chat/completions", web::post().to(chat::handle)))
            .service(resource("/v1/audio/speech", web::post().to(speech::handle)))
            .service(resource("/v1/audio/voices", web::get().to(operations::voices)))
            .service(resource("/v1/images/generations", web::post().to(images::handle)))
            .service(resource("/v1/videos", web::post().to(videos::create)).route(web::get().to(videos::list)))
            .service(resource("/v1/videos/sync", web::post().to(videos::sync)))
            .service(
                resource("/v1/videos/{id}", web::get().to(videos::retrieve)).route(web::delete().to(videos::delete)),
            )
            .service(resource("/v1/videos/{id}/content", web::get().to(videos::content)))
            .service(resource("/v1/models", web::get().to(operations::models)))
            .service(resource("/v1/models/{model:.+}", web::get().to(operations::model)))
            .service(resource("/v1/stages", web::get().to(operations::stages)))
            .service(resource("/v1/stages/{stage}", web::put().to(operations::scale)))
            .service(resource("/v1/traces", web::get().to(traces::list)))
            .service(resource("/v1/traces/{id}", web::get().to(traces::retrieve)))
            .service(resource("/health", web::get().to(operations::health)))
            .service(resource("/ready", web::get().to(operations::ready)))
            .service(resource("/metrics", web::get().to(operations::metrics)))
            .configure(transcriptions::routes)
            .configure(sockets::routes)
            .configure(console::routes)
            .default_service(web::to(async |request| no_route(StatusCode::NOT_FOUND, &request)))
    };
    let workers = std::thread::available_parallelism()?.get().div_ceil(2).min(4);
    // With half-closed connections refused, a client that leaves drops its handler at once.
    let server =
        HttpServer::new(app).workers(workers).h1_allow_half_closed(false).disable_signals().shutdown_timeout(5);
    Ok(server.listen(listener)?.run())
}

pub(super) fn resource(path: &str, route: Route) -> Resource {
    web::resource(path)
        .route(route)
        .default_service(web::to(async |request| no_route(StatusCode::METHOD_NOT_ALLOWED, &request)))
}

fn no_route(status: StatusCode, request: &HttpRequest) -> Result<HttpResponse, ApiError> {
    Err(ApiError::new(status, "unknown_route", format!("there is no {} {}", request.method(), request.path())))
}

async fn identify(
    request: ServiceRequest,
    next: Next<impl MessageBody>,
) -> Result<ServiceResponse<impl MessageBody>, Error> {
    let origin = Origin::new(request.headers().get("traceparent").and_then(|header| header.to_str().ok()));
    request.extensions_mut().insert(origin);
    let mut response = next.call(request).await?;
    response.headers_mut().insert(HeaderName::from_static("x-request-id"), HeaderValue::try_from(origin.id())?);
    Ok(response)
}
