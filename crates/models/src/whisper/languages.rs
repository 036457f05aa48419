//! The languages that Whisper has tokens for.

/// Codes and names, in the order of their tokens. Checkpoints before large-v3 lack the last.
const LANGUAGES: &str = "\
    en=english, zh=chinese, de=german, es=spanish, ru=russian, ko=korean, fr=french, ja=japanese, pt=portuguese, \
    tr=turkish, pl=polish, ca=catalan, nl=dutch, ar=arabic, sv=swedish, it=italian, id=indonesian, hi=hindi, \
    fi=finnish, vi=vietnamese, he=hebrew, uk=ukrainian, el=greek, ms=malay, cs=czech, ro=romanian, da=danish, \
    hu=hungarian, ta=tamil, no=norwegian, th=thai, ur=urdu, hr=croatian, bg=bulgarian, lt=lithuanian, la=latin, \
    mi=maori, ml=malayalam, cy=welsh, sk=slovak, te=telugu, fa=persian, lv=latvian, bn=bengali, sr=serbian, \
    az=azerbaijani, sl=slovenian, kn=kannada, et=estonian, mk=macedonian, br=breton, eu=basque, is=icelandic, \
    hy=armenian, ne=nepali, mn=mongolian, bs=bosnian, kk=kazakh, sq=albanian, sw=swahili, gl=galician, mr=marathi, \
    pa=punjabi, si=sinhala, km=khmer, sn=shona, yo=yoruba, so=somali, af=afrikaans, oc=occitan, ka=georgian, \
    be=belarusian, tg=tajik, sd=sindhi, gu=gujarati, am=amharic, yi=yiddish, lo=lao, uz=uzbek, fo=faroese, \
    ht=haitian creole, ps=pashto, tk=turkmen, nn=nynorsk, mt=maltese, sa=sanskrit, lb=luxembourgish, my=myanmar, \
    bo=tibetan, tl=tagalog, mg=malagasy, as=assamese, tt=tatar, haw=hawaiian, ln=lingala, ha=hausa, ba=bashkir, \
    jw=javanese, su=sundanese, yue=cantonese";

pub fn languages() -> impl Iterator<Item = (&'static str, &'static str)> {
    LANGUAGES.split(", ").filter_map(|language| language.split_once('='))
}

pub fn language_name(code: &str) -> Option<&'static str> {
    languages().find_map(|(own, name)| (own == code).then_some(name))
}

/// The place of a code, a locale such as `pt-BR`, or an English name.
pub fn find_language(given: &str) -> Option<usize> {
    let given = given.trim().to_lowercase();
    let code = match given.split(['-', '_']).next()? {
        // ISO 639-1's codes, where Whisper has others.
        "jv" => "jw",
        "nb" => "no",
        code => code,
    };
    languages().position(|(own, name)| own == code || name == given)
}
