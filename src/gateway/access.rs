//! Who may call the API: those who have its key, and of web pages only its own and the operator's.

use std::net::IpAddr;

use actix_cors::Cors;
use actix_web::body::{EitherBody, MessageBody};
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::StatusCode;
use actix_web::http::header::{AUTHORIZATION, AsHeaderName, HOST, ORIGIN, SEC_WEBSOCKET_PROTOCOL, USER_AGENT};
use actix_web::middleware::Next;
use actix_web::web::Data;
use anyhow::{Context, Result, ensure};
use reqwest::Url;
use subtle::ConstantTimeEq;

use super::api::ApiError;
use crate::cli;

/// A browser cannot give a socket a header, so OpenAI's clients name the key in a subprotocol.
const KEY_PROTOCOL: &str = "openai-insecure-api-key.";

pub struct Access {
    key: Option<String>,
    on_loopback: bool,
    any_origin: bool,
    origins: Vec<Url>,
}

impl Access {
    pub fn new(http: &cli::Http, bound: IpAddr) -> Result<Self> {
        let (key, on_loopback) = (http.key.read()?, bound.to_canonical().is_loopback());
        ensure!(
            key.is_some() || on_loopback || http.no_api_key,
            "anyone who can reach {bound} could use the API: give it a key with OMNISTAGE_API_KEY or --api-key, or pass --no-api-key (OMNISTAGE_NO_API_KEY=1)"
        );
        let given = http.allow_origin.iter().map(|origin| origin.trim()).filter(|origin| !origin.is_empty());
        let parse = |origin: &str| {
            let url = Url::parse(origin).ok().filter(|url| url.has_host() && matches!(url.path(), "" | "/"));
            url.with_context(|| {
                format!("--allow-origin takes an origin such as https://app.example.com, got {origin:?}")
            })
        };
        let origins = given.clone().filter(|&origin| origin != "*").map(parse).collect::<Result<_>>()?;
        Ok(Self { key, on_loopback, any_origin: given.clone().any(|origin| origin == "*"), origins })
    }

    fn allows(&self, origin: &[u8]) -> bool {
        self.any_origin || self.origins.iter().any(|url| url.as_str().trim_end_matches('/').as_bytes() == origin)
    }

    /// A page whose own name is made to resolve to this server counts as its origin, but cannot hide that name.
    fn is_own_name(&self, host: &str) -> bool {
        let Ok(url) = Url::parse(&format!("http://{host}")) else { return false };
        let is_listed = |name| self.any_origin || self.origins.iter().any(|origin| origin.domain() == Some(name));
        url.domain().is_none_or(|name| name == "localhost" || name.ends_with(".localhost") || is_listed(name))
    }

    fn check_page(&self, request: &ServiceRequest) -> Result<(), String> {
        let (origin, host) = (request.headers().get(ORIGIN), header(request, HOST));
        let is_browser =
            origin.is_some() || header(request, USER_AGENT).is_some_and(|agent| agent.starts_with("Mozilla/"));
        let is_exposed = self.key.is_none() && (self.on_loopback || is_browser);
        if let Some(host) = host.filter(|host| is_exposed && !self.is_own_name(host)) {
            return Err(format!("with no API key, the name {host:?} must be that of an --allow-origin"));
        }
        let site = header(request, "sec-fetch-site");
        let is_own = |origin: &str| site == Some("same-origin") || origin.split_once("://").map(|(_, at)| at) == host;
        match origin {
            Some(origin) if self.allows(origin.as_bytes()) || origin.to_str().is_ok_and(is_own) => Ok(()),
            Some(origin) => Err(format!("pages of {origin:?} may not call this server; see --allow-origin")),
            // An image, a script or a frame has no origin header. A link that the user follows is no call.
            None if matches!(site, Some("cross-site" | "same-site"))
                && header(request, "sec-fetch-dest") != Some("document")
                && !self.any_origin =>
            {
                Err("pages of other origins may not embed this server's replies".into())
            }
            None => Ok(()),
        }
    }

    fn has_key(&self, request: &ServiceRequest) -> bool {
        let Some(key) = &self.key else { return true };
        let bearer = header(request, AUTHORIZATION).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
        let protocols = header(request, SEC_WEBSOCKET_PROTOCOL).unwrap_or_default().split(',');
        let offered = protocols.filter_map(|protocol| protocol.trim().strip_prefix(KEY_PROTOCOL));
        bearer.into_iter().chain(offered).any(|given| given.as_bytes().ct_eq(key.as_bytes()).into())
    }

    fn check(&self, request: &ServiceRequest) -> Result<(), ApiError> {
        self.check_page(request)
            .map_err(|message| ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message))?;
        if is_public(request.path()) || self.has_key(request) {
            return Ok(());
        }
        let message = "this server needs its API key, as `Authorization: Bearer KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message.into()))
    }
}

/// These need no key, as they tell nothing of the deployment that a probe may not know.
pub fn is_public(path: &str) -> bool {
    matches!(path, "/" | "/health" | "/ready" | "/openapi.json") || path.starts_with("/console/")
}

fn header(request: &ServiceRequest, name: impl AsHeaderName) -> Option<&str> {
    request.headers().get(name)?.to_str().ok()
}

pub async fn guard(
    access: Data<Access>,
    request: ServiceRequest,
    next: Next<impl MessageBody>,
) -> actix_web::Result<ServiceResponse<EitherBody<impl MessageBody>>> {
    match access.check(&request) {
        Ok(()) => Ok(next.call(request).await?.map_into_left_body()),
        Err(refusal) => Ok(request.error_response(refusal).map_into_right_body()),
    }
}

pub fn cors(access: Data<Access>) -> Cors {
    let cors = Cors::default().allowed_origin_fn(move |origin, _| access.allows(origin.as_bytes()));
    cors.allow_any_method().allow_any_header().expose_headers(["x-request-id", "retry-after"]).max_age(600)
}
