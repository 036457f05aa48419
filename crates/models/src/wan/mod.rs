//! Wan text-to-video.
