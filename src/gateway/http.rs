//! The HTTP server and its routes.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use actix_web::body::MessageBody;
use actix_web::dev::{Server, ServiceRequest, ServiceResponse};
use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderName, HeaderValue};
use actix_web::middleware::{Next, from_fn};
use actix_web::web::{self, Data};
use actix_web::{App, Error, HttpMessage, HttpRequest, HttpResponse, HttpServer, Resource};
use anyhow::Result;

use super::api::connections::{self, Connections};
use super::api::{ApiError, contract};
use super::{Access, Gateway, Origin, access};

/// Left to itself the kernel buffers minutes of audio for a client that has stopped reading.
const SEND_BUFFER_BYTES: usize = 128 << 10;
/// How long the rest of a refused body is taken and dropped, since many clients read nothing until they have sent it.
const LINGER: Duration = Duration::from_secs(5);

pub fn server(gateway: Arc<Gateway>, listener: TcpListener, access: Access) -> Result<Server> {
    rustix::net::sockopt::set_socket_send_buffer_size(&listener, SEND_BUFFER_BYTES)?;
    // A request that stalls fails, but only the kernel can end a connection on which nothing can be written.
    let stall_ms = gateway.pipeline.config.stall_seconds.get().saturating_add(2).saturating_mul(1000);
    rustix::net::sockopt::set_tcp_user_timeout(&listener, stall_ms.min(i32::MAX as u32))?;
    rustix::net::listen(&listener, 1024)?;
    let (access, config) = (Data::new(access), &gateway.pipeline.config);
    let idle = Duration::from_secs(config.idle_seconds.get().into());
    let connections = Connections::new(config.max_connections.get());
    let app = move || {
        App::new()
            .app_data(Data::from(gateway.clone()))
            .app_data(access.clone())
            .wrap(from_fn(connections::admit))
            .wrap(from_fn(access::guard))
            .wrap(access::cors(access.clone()))
            .wrap(from_fn(identify))
            .service(resources())
            .default_service(web::to(async |request| no_route(StatusCode::NOT_FOUND, &request)))
    };
    let workers = std::thread::available_parallelism()?.get().div_ceil(2).min(4);
    let server = HttpServer::new(app)
        .workers(workers)
        // Accepting must go on a little past the limit, for that is what closes the idle.
        .max_connections(connections.most.div_ceil(workers) + 8)
        .on_connect(move |stream, data| connections.accept(stream, data))
        .keep_alive(idle)
        .client_request_timeout(idle)
        .client_disconnect_timeout(LINGER)
        // A client that leaves then drops its handler at once.
        .h1_allow_half_closed(false)
        .disable_signals()
        .shutdown_timeout(5);
    Ok(server.listen(listener)?.run())
}

fn resources() -> Vec<Resource> {
    let (mut endpoints, mut resources) = (contract::endpoints(), Vec::new());
    while let Some(path) = endpoints.first().map(|endpoint| endpoint.path) {
        let others = web::to(async |request| no_route(StatusCode::METHOD_NOT_ALLOWED, &request));
        let routes = endpoints.extract_if(.., |endpoint| endpoint.path == path).map(|endpoint| endpoint.route);
        resources.push(routes.fold(web::resource(path).default_service(others), Resource::route));
    }
    resources
}

pub(super) fn no_route(status: StatusCode, request: &HttpRequest) -> Result<HttpResponse, ApiError> {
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
