use baton_media::{Domain, Source, UrlError};

#[test]
fn a_url_is_a_file_or_something_to_fetch() {
    let file = || Ok(Source::File(b"abcd"[..].into()));
    let long = format!("https://example.com/{}", "a".repeat(9000));
    for (url, want) in [
        ("data:image/png;base64,YWJjZA==", file()),
        ("DATA:;base64,YWJj\r\nZA", file()),
        ("data:image/png;base64,YWJjZA%3D%3D", file()),
        ("data:,ab%63d", file()),
        ("HTTPS://example.com/a", Ok(Source::Remote("HTTPS://example.com/a".into()))),
        ("data:image/png;base64,b'YWJjZA=='", Err(UrlError::Base64)),
        ("data:image/png;base64", Err(UrlError::NoComma)),
        ("file:///picture.png", Err(UrlError::Scheme)),
        ("YWJjZA==", Err(UrlError::Scheme)),
        (&long, Err(UrlError::TooLong)),
    ] {
        assert_eq!(Source::parse(url), want, "{url}");
    }
}

#[test]
fn a_domain_is_a_host_and_perhaps_a_port() {
    let domain = |text: &str| text.parse::<Domain>();
    assert_eq!(domain("Example.COM").unwrap(), domain("example.com").unwrap());
    assert_ne!(domain("example.com:80").unwrap(), domain("example.com").unwrap());
    assert_ne!(domain("example.com:443").unwrap(), domain("example.com").unwrap());
    assert!(domain("[::1]:8080").is_ok());
    for text in ["", "https://example.com", "example.com/images", "*.example.com", "me@example.com"]
    {
        assert!(domain(text).is_err(), "{text}");
    }
}
