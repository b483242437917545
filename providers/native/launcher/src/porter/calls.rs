//! What clients ask of the porter itself.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_native_plan::{Call, Saving};
use pinfold_tunnel::Socket;
use pinfold_tunnel::message::Inward;
use pinfold_wire::passing;

use super::{Porter, network, now, room};
use crate::init::jail::place;

/// A client's connection, which lasts until the client closes it.
pub(super) struct Caller {
    stream: UnixStream,
    stage: Stage,
}

#[derive(PartialEq)]
enum Stage {
    Asking,
    AwaitingCapture,
    AwaitingDial(u16),
    Queued(Saving),
    /// It is to take this directory away.
    Collecting {
        dir: PathBuf,
        stands_still: bool,
    },
    Answered,
}

impl Caller {
    fn answer(&mut self, result: Result<Vec<OwnedFd>>) {
        let fds: Vec<_> = result.iter().flatten().map(AsFd::as_fd).collect();
        let _ = passing::send(&self.stream, &result.as_ref().map(drop), &fds);
        self.stage = Stage::Answered;
    }
}

impl Porter {
    pub(super) fn admit_callers(&mut self) {
        while let Ok((stream, _)) = self.doors[1].accept() {
            let number = self.next_number();
            if stream
                .set_nonblocking(true)
                .and_then(|()| self.tunnel.watch(&stream, number))
                .is_ok()
            {
                self.callers.insert(number, Caller { stream, stage: Stage::Asking });
            }
        }
    }

    pub(super) fn attend(&mut self, number: u32) {
        let Some(mut caller) = self.callers.remove(&number) else { return };
        // A call is small, and comes in one piece.
        match passing::receive(&caller.stream) {
            Ok((call, _)) if caller.stage == Stage::Asking => self.take(number, &mut caller, call),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return self.see_off(caller.stage),
        }
        self.callers.insert(number, caller);
        self.take_saves();
    }

    fn take(&mut self, number: u32, caller: &mut Caller, call: Call) {
        match call {
            Call::Sockets(kinds) => caller.answer(pinfold_guest::sockets(&kinds, self.key)),
            Call::Capture => {
                self.tunnel.tell(&Inward::Capture);
                caller.stage = Stage::AwaitingCapture;
            }
            Call::Dial(port) => {
                self.tunnel.tell(&Inward::Dial(number, port));
                caller.stage = Stage::AwaitingDial(port);
            }
            Call::Save(saving) => caller.stage = Stage::Queued(saving),
        }
    }

    /// One at a time: other calls come in while a save waits for the tenant.
    fn take_saves(&mut self) {
        if std::mem::replace(&mut self.is_saving, true) {
            return;
        }
        let queued = |(number, caller): (&u32, &Caller)| match &caller.stage {
            Stage::Queued(saving) => Some((*number, saving.clone())),
            _ => None,
        };
        while let Some((number, saving)) = self.callers.iter().find_map(queued) {
            let (dir, saved) = match room::check(self.disk_reserve, saving.with_disk) {
                Ok(()) => self.save(&saving),
                refused => (Path::new(place::WORK).join(&saving.name), refused),
            };
            let stage = Stage::Collecting { dir, stands_still: !saving.with_disk };
            match self.callers.get_mut(&number) {
                Some(caller) => {
                    caller.answer(saved.map(|()| Vec::new()));
                    caller.stage = stage;
                }
                None => self.see_off(stage),
            }
        }
        self.is_saving = false;
    }

    fn see_off(&mut self, stage: Stage) {
        if let Stage::Collecting { dir, stands_still } = stage {
            let _ = fs::remove_dir_all(dir);
            if stands_still {
                self.monitor.run_on();
                self.tunnel.tell(&Inward::Wake(now()));
            }
        }
    }

    pub(super) fn captured(&mut self, result: &Result<()>) {
        let waiting = self.callers.values_mut().filter(|it| it.stage == Stage::AwaitingCapture);
        waiting.for_each(|caller| caller.answer(result.clone().map(|()| Vec::new())));
    }

    pub(super) fn dialled(&mut self, number: u32, is_open: bool) {
        let mut ours = Err(io::ErrorKind::NotConnected.into());
        if let Some(caller) = self.callers.get_mut(&number)
            && let Stage::AwaitingDial(port) = caller.stage
        {
            let pair = match is_open {
                true => network::pair().context("cannot connect to the sandbox"),
                false => Err(Error::new(
                    ErrorKind::NotFound,
                    format!("nothing listens on the sandbox's port {port}"),
                )),
            };
            caller.answer(pair.map(|[near, far]| {
                ours = Ok(Socket(near));
                vec![far]
            }));
        }
        if is_open && number >= pinfold_tunnel::FIRST_OPENED {
            self.tunnel.attach(number, ours);
        }
    }
}
