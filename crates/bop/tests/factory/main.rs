//! The first suite: the real `bop`, with real git, processes and files. It needs only git and sh.

mod archives;
mod backlog;
mod board;
mod checkout;
mod commands;
mod crashes;
mod dispatch;
mod files;
mod format;
mod gate;
mod icons;
mod land;
mod layers;
mod links;
mod maintain;
mod mishaps;
mod processes;
mod promises;
mod providers;
mod repositories;
mod skill;
mod stages;
mod views;
mod workspaces;
mod world;
mod zellij;
