//! Covering secrets in what a server sends. Each byte becomes a `*`, so all lengths stay true.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming};
use hyper::header::HeaderValue;
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// The forms in which secrets could come back.
#[derive(Clone, Default)]
pub(crate) struct Mask(Arc<Vec<Finder<'static>>>);

impl Mask {
    /// Adds a secret as it is, and as JSON, a URL and base64 at each offset would write it.
    pub(crate) fn add(&mut self, secret: &str) {
        if self.has(secret) {
            return;
        }
        let json = serde_json::Value::from(secret).to_string();
        let json = &json[1..json.len() - 1];
        let in_url = utf8_percent_encode(secret, IN_URLS).to_string();
        let mut forms = vec![secret.into(), json.into(), json.replace('/', "\\/"), in_url];
        for offset in 0..3 {
            let shifted = [&[0; 2][..offset], secret.as_bytes()].concat();
            // The characters that depend on the secret alone.
            let own = (offset * 4).div_ceil(3)..shifted.len() * 4 / 3;
            let encoded =
                [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD].map(|it| it.encode(&shifted));
            forms.extend(encoded.map(|text| text[own.clone()].to_owned()));
        }
        for form in forms {
            if !self.has(&form) {
                Arc::make_mut(&mut self.0).push(Finder::new(&form).into_owned());
            }
        }
    }

    fn has(&self, form: &str) -> bool {
        self.0.iter().any(|known| known.needle() == form.as_bytes())
    }

    /// Says whether there was anything to cover.
    pub(super) fn cover(&self, bytes: &mut [u8]) -> bool {
        let found = |form: &Finder| {
            Vec::from_iter(form.find_iter(bytes).map(|start| start..start + form.needle().len()))
        };
        let places = Vec::from_iter(self.0.iter().flat_map(found));
        places.iter().for_each(|place| bytes[place.clone()].fill(b'*'));
        !places.is_empty()
    }

    /// Adds `bytes` to those that are `held`, and returns as much as cannot be the start of a secret.
    ///
    /// What is held does not depend on the secret's text. If it did, a sandbox that can have its
    /// guesses echoed would learn from the delay whether each was right.
    pub(crate) fn feed(&self, held: &mut Vec<u8>, bytes: &[u8]) -> Vec<u8> {
        held.extend(bytes);
        self.cover(held);
        let longest = self.0.iter().map(|form| form.needle().len()).max().unwrap_or(0);
        // No form has a control character, so a line of a stream is never kept waiting.
        let tail = held.iter().rev().take(longest).take_while(|it| !it.is_ascii_control()).count();
        let tail = held.split_off(held.len() - tail);
        std::mem::replace(held, tail)
    }

    pub(super) fn cover_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            if self.cover(&mut bytes) {
                *value = HeaderValue::try_from(bytes).unwrap_or(HeaderValue::from_static("*"));
            }
        }
    }

    pub(super) fn cover_body(self, body: Incoming) -> Covered {
        Covered { body, mask: self, held: Vec::new() }
    }
}

/// A body with its secrets covered, and without its trailers.
pub(super) struct Covered {
    body: Incoming,
    mask: Mask,
    held: Vec<u8>,
}

impl Body for Covered {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, mask, held } = &mut *self;
        loop {
            let ready = match ready!(Pin::new(&mut *body).poll_frame(context)).transpose()? {
                Some(frame) => mask.feed(held, frame.data_ref().map_or(&[], |data| data)),
                None if held.is_empty() => return Poll::Ready(None),
                None => std::mem::take(held),
            };
            if !ready.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(ready.into()))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.body.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;

    use super::*;

    const SECRET: &str = "s3cr3t/\"value+0123456789";

    fn mask() -> Mask {
        let mut mask = Mask::default();
        mask.add(SECRET);
        mask
    }

    #[test]
    fn a_secret_is_covered_wherever_the_stream_is_cut() {
        let text = format!("a{SECRET}{SECRET}\nb {SECRET}");
        for piece in 1..text.len() {
            let (mask, mut held) = (mask(), Vec::new());
            let sent = text.as_bytes().chunks(piece).flat_map(|it| mask.feed(&mut held, it));
            let sent = [sent.collect(), held].concat();
            assert_eq!(sent, text.replace(SECRET, &"*".repeat(SECRET.len())).as_bytes());
        }
    }

    #[test]
    fn its_usual_encodings_are_covered() {
        let logins =
            ["a:", "ab:", "abc:"].map(|it| BASE64_STANDARD.encode(format!("{it}{SECRET}")));
        let others = ["s3cr3t%2F%22value%2B0123456789", r#"s3cr3t\/\"value+0123456789"#];
        for form in logins.into_iter().chain(others.map(String::from)) {
            let mut bytes = form.clone().into_bytes();
            mask().cover(&mut bytes);
            let covered = bytes.iter().filter(|it| **it == b'*').count();
            // Base64 keeps the user's name, and the characters that it shares with the secret.
            assert!(covered >= form.len().min(31), "{form}");
        }
    }

    #[test]
    fn what_is_held_back_tells_nothing_and_is_never_a_whole_line() {
        let sent = |text: &str| mask().feed(&mut Vec::new(), text.as_bytes());
        assert_eq!(sent("line\ns3cr"), sent("line\nxxxx"));
        assert_eq!(sent("data: s3cr\n\n"), b"data: s3cr\n\n");
    }
}
