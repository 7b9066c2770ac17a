//! The web board's routes, and the guard in front of them.
//!
//! Loopback alone keeps no web page out, so every request must name this host, come from no other origin, and
//! carry the token. The token rides in the address, as a cookie would go to every other port too.

use std::future::ready;
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use anyhow::{Result, bail, ensure};
use axum::extract::{Path, Query, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::sse::{Event, Sse};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Form, Router};
use bop_core::board::Board;
use bop_core::board::index::Index;
use bop_core::factory::Factory;
use bop_core::steer;
use serde::Deserialize;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use uuid::Uuid;

use super::Site;
use crate::views::timeline::{RECENT_JOBS, Timeline};
use crate::{deal, machine, ui};

pub struct Server {
    pub url: String,
    board: Board,
    token: Uuid,
    /// Counts the board's changes. A page that was made at another count fetches itself again.
    version: watch::Sender<u64>,
}

type Shared = State<Arc<Server>>;

impl Server {
    /// Serves on a thread of its own, until the process ends.
    pub fn start(board: Board, listener: TcpListener) -> Result<Arc<Self>> {
        let token = Uuid::new_v4();
        let url = format!("http://{}/?token={}", listener.local_addr()?, token.simple());
        let server = Arc::new(Self { url, board, token, version: watch::Sender::new(0) });
        let script = ([(header::CONTENT_TYPE, "text/javascript; charset=utf-8")], include_str!("board.js"));
        let routes = Router::new()
            .route("/", get(|server| page(server, |site| site.board())))
            .route("/timeline", get(|server| page(server, timeline)))
            .route("/card/{id}", get(|server, Path::<String>(id)| page(server, move |site| site.card(&id))))
            .route(
                "/card/{id}/log",
                get(|server, Path::<String>(id)| page(server, move |site| site.log(&id))),
            )
            .route("/card/{id}/{action}", post(step_in))
            .route("/deal", post(deal_card))
            .route("/changes", get(changes))
            .route("/board.js", get(move || ready(script.clone())))
            .layer(middleware::from_fn_with_state(Arc::clone(&server), guard))
            .with_state(Arc::clone(&server));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        thread::spawn(move || runtime.block_on(axum::serve(listener, routes).into_future()));
        Ok(server)
    }

    pub fn announce_change(&self) {
        self.version.send_modify(|version| *version += 1);
    }

    fn admit(&self, request: &Request) -> Result<()> {
        #[derive(Deserialize)]
        struct Pass {
            token: String,
        }
        let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        let host = header(header::HOST).unwrap_or_default();
        // Any port will do, as an SSH tunnel may have another.
        let name = host
            .rsplit_once(':')
            .filter(|(_, port)| port.parse::<u16>().is_ok())
            .map_or(host, |(name, _)| name);
        ensure!(
            ["127.0.0.1", "localhost"].contains(&name),
            "This board answers only as 127.0.0.1 or localhost."
        );
        ensure!(
            header(header::ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == Some(host)),
            "This board takes no requests from other sites."
        );
        // As numbers, so that how long the comparison takes gives nothing away.
        let given =
            Query::<Pass>::try_from_uri(request.uri()).ok().and_then(|pass| pass.token.parse::<Uuid>().ok());
        ensure!(
            given.is_some_and(|given| given.as_u128() ^ self.token.as_u128() == 0),
            "The token is missing or old. Open the address that `bop serve` printed."
        );
        Ok(())
    }
}

async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    let mut response = match server.admit(&request) {
        Ok(()) => next.run(request).await,
        Err(refusal) => (StatusCode::FORBIDDEN, refusal.to_string()).into_response(),
    };
    let headers = [
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// Does work that reads files and starts git. An error goes back as plain text.
async fn respond<T: IntoResponse + Send + 'static>(
    State(server): Shared,
    work: impl FnOnce(&Site) -> Result<T> + Send + 'static,
) -> Response {
    let version = *server.version.borrow();
    let done =
        tokio::task::spawn_blocking(move || work(&Site::served(&server.board, server.token, version))).await;
    match done.map_err(Into::into).flatten() {
        Ok(reply) => reply.into_response(),
        Err(error) => (StatusCode::UNPROCESSABLE_ENTITY, ui::clean(&format!("{error:#}"))).into_response(),
    }
}

async fn page(server: Shared, render: impl FnOnce(&Site) -> Result<String> + Send + 'static) -> Response {
    respond(server, |site| render(site).map(Html)).await
}

fn timeline(site: &Site) -> Result<String> {
    site.timeline(&Timeline::read(&Index::read(site.board)?, RECENT_JOBS)?)
}

async fn changes(State(server): Shared) -> impl IntoResponse {
    let event = |version: u64| anyhow::Ok(Event::default().data(version.to_string()));
    Sse::new(WatchStream::new(server.version.subscribe()).map(event))
}

#[derive(Deserialize)]
struct Page {
    shown: Option<String>,
}

async fn step_in(
    server: Shared,
    Path((id, action)): Path<(String, String)>,
    Query(page): Query<Page>,
) -> Response {
    respond(server, move |site| {
        match action.as_str() {
            "approve" => {
                steer::approve(&Factory::open(site.board, &machine()?)?, &id, page.shown.as_deref())?
            }
            "retry" => steer::retry(site.board, &id)?,
            "kill" => steer::kill(site.board, &machine()?, &id)?,
            _ => bail!("{action:?} is not one of approve, retry and kill"),
        };
        Ok(Redirect::to(&format!("/{}", site.query)))
    })
    .await
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Deal {
    spec: String,
    template: String,
    id: String,
    check: String,
}

async fn deal_card(server: Shared, Form(form): Form<Deal>) -> Response {
    respond(server, move |site| {
        let spec = form.spec.replace("\r\n", "\n");
        ensure!(!spec.trim().is_empty(), "say what you want done");
        let given = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let id = given(&form.id).map_or_else(|| deal::id_for(site.board, &spec), Ok)?;
        let template = given(&form.template).unwrap_or("implement".into());
        let options = deal::Options { check: Vec::from_iter(given(&form.check)), ..Default::default() };
        deal::card(site.board, &template, &id, Some(&spec), options)?;
        Ok(Redirect::to(&format!("/{}", site.query)))
    })
    .await
}
